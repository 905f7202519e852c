"""Turns verdicts and text into per-token rewards."""
