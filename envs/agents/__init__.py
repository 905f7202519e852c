"""Agents, which work in a session: with our tools, or with a loop of their own."""
