"""Runs episodes, in any environment, with models that rollout workers serve."""
