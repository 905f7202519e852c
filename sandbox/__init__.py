"""Runs a candidate's tests in a container and returns a verdict."""
