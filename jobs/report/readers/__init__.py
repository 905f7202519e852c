"""Reads what runs and evaluations have stored."""
