"""Samples replies from the policy."""
