"""The rewards, which turn verdicts and text into numbers, and the reward models and their data."""
