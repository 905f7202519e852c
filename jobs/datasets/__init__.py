"""Makes tasks from repositories and from submission logs."""
