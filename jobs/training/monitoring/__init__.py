"""Watches a run: held-out pass rates, the audit of learned rewards, and warnings."""
