"""Updates the policy, on a group of DeepSpeed ranks."""
