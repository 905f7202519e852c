def doctor() -> None:
    """Say what this machine can run, and how to mend what it cannot."""
