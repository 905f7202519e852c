"""`repairgym report`: the folders of runs and evaluations, as one HTML page."""
