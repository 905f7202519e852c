"""Reports from a Python test to the runner. Old repositories load this too, so it suits Python 3.6."""

import json
import os
import sys
import time
from contextlib import contextmanager
from types import FrameType
from typing import Any, Dict, Iterator, List, MutableMapping, Optional, Set

ROOT = "/testbed/"
REPORT_FD = 3
MAX_MESSAGE = 2000
MAX_FRAMES = 32


class Reporter:
    def __init__(self, settings: MutableMapping[str, str] = os.environ, descriptor: int = REPORT_FD) -> None:
        """It takes its own settings out, so that the candidate does not inherit them."""
        self._key = settings.pop("REPAIRGYM_KEY", "").encode()
        self._wants_coverage = bool(settings.pop("REPAIRGYM_COVERAGE", ""))
        self._pid, self._descriptor = os.getpid(), descriptor
        self._lines: Dict[str, Set[int]] = {}
        # Bound now, because the candidate may replace them.
        self._write, self._encode = os.write, json.JSONEncoder().encode
        self._clock = time.monotonic
        self._began = self._clock()

    def send(self, **record: Any) -> None:
        if os.getpid() == self._pid:  # A candidate's forked child does not speak for it.
            data = b"\n" + self._key + self._encode(record).encode() + b"\n"
            while data:
                data = data[self._write(self._descriptor, data) :]

    def start(self, name: str) -> None:
        self.send(start=name)
        self._began = self._clock()
        if self._wants_coverage:
            import threading

            self._lines = {}
            threading.settrace(self._trace)
            sys.settrace(self._trace)

    def finish(self, name: str, status: str, error: Optional[BaseException] = None, message: str = "") -> None:
        seconds, covered = self._clock() - self._began, None
        if self._wants_coverage:
            sys.settrace(None)
            covered = {path[len(ROOT) :]: sorted(lines) for path, lines in list(self._lines.items())}
        if isinstance(error, MemoryError):
            status = "out_of_memory"
        if error is not None and not message:
            message = describe(error)
        evidence = {"message": message[:MAX_MESSAGE], "frames": frames(error), "covered": covered}
        self.send(test=name, status=status, seconds=seconds, **evidence)

    @contextmanager
    def untraced(self) -> Iterator[None]:
        is_tracing = sys.gettrace() == self._trace
        if is_tracing:
            sys.settrace(None)
        yield
        if is_tracing:
            sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        path = frame.f_code.co_filename
        if not path.startswith(ROOT):
            return None
        if event == "line":
            self._lines.setdefault(path, set()).add(frame.f_lineno)
        return self._trace


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(unprintable)"
    return type(error).__name__ + (": " + text if text else "")


def frames(error: Optional[BaseException]) -> List[List[Any]]:
    """[path, line, function] from the first frame of the task's own; the middle of a long stack is left out."""
    found: List[List[Any]] = []
    trace = error.__traceback__ if error is not None else None
    while trace is not None:
        code = trace.tb_frame.f_code
        path = code.co_filename
        if (found or path.startswith((ROOT, "<case"))) and not path.startswith("<guest>"):
            found.append([path[len(ROOT) :] if path.startswith(ROOT) else path, trace.tb_lineno, code.co_name])
        trace = trace.tb_next
    return found if len(found) <= MAX_FRAMES else found[: MAX_FRAMES // 2] + found[-MAX_FRAMES // 2 :]
