"""The two kinds of failure that a user can meet."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """Something that the user gave is wrong. The command line exits with status 2."""


class InfrastructureError(Exception):
    """Something that we depend on failed. The command line exits with status 3."""


@contextmanager
def as_input_error(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Raises an InputError in place of these exceptions. Its message is `problem`, and then their cause."""
    try:
        yield
    except kinds as error:
        raise InputError(f"{problem}: {getattr(error, 'strerror', None) or error}") from None
