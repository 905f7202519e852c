"""The `sitecustomize` of a traced command: each Python process records its lines in a file. It suits Python 3.6."""

import atexit
import os
import sys
import tempfile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import evidence
else:
    import repairgym_evidence as evidence


def new_reporter() -> evidence.Reporter:
    """A file, because the programs between the sandbox and this process may close the usual descriptor."""
    descriptor, _ = tempfile.mkstemp(".trace", dir=os.path.dirname(__file__))
    return evidence.Reporter("", True, descriptor)


if __name__ == "sitecustomize":
    reporter = new_reporter()
    atexit.register(lambda: reporter.finish("", "passed", getattr(sys, "last_value", None)))
    reporter.start("")
