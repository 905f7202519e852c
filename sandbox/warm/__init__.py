"""The warm pytest, which does ahead of time the work that every run of a repository would repeat."""
