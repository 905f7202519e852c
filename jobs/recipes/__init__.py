"""Recipes: their schema, their loader, and the ones that are shipped."""
