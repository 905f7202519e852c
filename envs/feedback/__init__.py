"""Feedback in words: the policy that writes it, the editor that follows it, and advice to an agent."""
