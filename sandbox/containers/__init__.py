"""Containers, by bubblewrap or Docker, and the slots that keep them warm."""
