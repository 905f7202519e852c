"""The `sitecustomize` of a traced command: each Python process records its lines in a file. It suits Python 3.6."""

import atexit
import os
import sys
import tempfile

from .. import evidence


def trace_until_exit() -> None:
    """Reports to a file, since a parent process may have closed the usual descriptor."""
    reporter = evidence.Reporter("", True, tempfile.mkstemp(".trace", dir=os.path.dirname(__file__))[0])
    atexit.register(lambda: reporter.finish("", "passed", getattr(sys, "last_value", None)))
    reporter.start("")


if __name__ == "sitecustomize":
    trace_until_exit()
