"""The two kinds of failure that a user can meet."""


class InputError(Exception):
    """Something that the user gave is wrong. The command line exits with status 2."""


class InfrastructureError(Exception):
    """Something that we depend on failed. The command line exits with status 3."""
