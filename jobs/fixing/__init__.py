"""`fix`: from a project whose tests fail to a verified diff."""
