"""`repairgym eval`: samples repairs from a model or an endpoint, grades them, and reports pass@k."""
