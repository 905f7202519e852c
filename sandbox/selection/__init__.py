"""The rest of a repository's suite, and which of its tests a repair can affect."""
