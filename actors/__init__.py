"""The four roles: rollout, executor, scorer and learner."""
