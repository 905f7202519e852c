"""Loads tokenizers and weights, for reward models and policies alike."""
