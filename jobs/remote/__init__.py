"""Running on a cluster from afar: what a job carries there, and what comes back."""
