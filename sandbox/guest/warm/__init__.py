"""The warm pytest, which forks for each run of a grader or of an agent."""
