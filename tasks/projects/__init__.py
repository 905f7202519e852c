"""Reads a project without running it: its history, its dependencies and its test files."""
