"""What a task runs in: its repository, packages and image, prepared once and cached on the node."""
