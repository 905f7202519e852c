"""The formats in which a model writes a repair."""
