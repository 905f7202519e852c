"""Runs the tests on replies."""
