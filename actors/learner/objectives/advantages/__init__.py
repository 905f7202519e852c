"""GRPO's advantages. Each is a function with the name of its file, as `plugins.Advantage` describes."""
