"""What commands keep on disk: run folders, logs, results and resumable JSON Lines files."""
