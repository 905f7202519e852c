"""The elastic pool of actors, with its queue, retries and affinity."""
