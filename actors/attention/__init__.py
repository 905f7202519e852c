"""Runs a transformers model on a prefix tree, so that what several sequences share is computed once."""
