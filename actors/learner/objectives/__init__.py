"""What the learner optimises."""
