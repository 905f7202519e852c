"""Source that runs inside the container: the standard library only, Python 3.8 or later."""
