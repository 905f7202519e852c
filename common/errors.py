"""The two kinds of failure that a user can meet."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial


class InputError(Exception):
    """Something that the user gave is wrong. The command line exits with status 2."""


class InfrastructureError(Exception):
    """Something that we depend on failed. The command line exits with status 3."""


@contextmanager
def reraise(kind: type[Exception], problem: str, *causes: type[Exception]) -> Iterator[None]:
    """Raises an error of this kind in place of those `causes`. Its message is `problem`, and then the cause's."""
    try:
        yield
    except causes as error:
        if isinstance(error, OSError) and error.strerror and str(error.filename or "") in problem:
            raise kind(f"{problem}: {error.strerror}") from None
        raise kind(f"{problem}: {error}") from None


as_input_error = partial(reraise, InputError)
