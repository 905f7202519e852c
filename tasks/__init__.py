"""The records (task, patch, verdict) and their sources."""
