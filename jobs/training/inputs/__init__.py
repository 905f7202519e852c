"""What a run starts from: its tasks, their environments, and a model made from scratch."""
