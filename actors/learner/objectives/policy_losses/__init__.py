"""The policy losses. Each is a function with the name of its file, as `plugins.PolicyLoss` describes."""
