"""Builds Coffee-style tasks from a submission log, in steps that share one folder."""
