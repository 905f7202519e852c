"""The networks that the learner trains, and what makes them smaller or faster."""
