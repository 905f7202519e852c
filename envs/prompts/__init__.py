"""What goes into a prompt, and how it becomes tokens."""
