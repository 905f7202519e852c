"""`repairgym train`: starts the workers of a run, and takes them through its stages."""
