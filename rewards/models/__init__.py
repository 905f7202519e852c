"""Reward models: their data, their scores and their quality."""
