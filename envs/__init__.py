"""What a policy sees, and how its reply is read."""
