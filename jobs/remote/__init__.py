"""Submits jobs to a Ray cluster from another machine, and fetches their results."""
