"""Reports from a Python test to the runner. Old repositories load this too, so it suits Python 3.6."""

import json
import os
import sys
import time
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, Dict, Iterator, List, Optional, Sequence, Set, Tuple

ROOT = "/testbed/"
REPORT_FD, SECRET_FD, EXTRA_FD = 3, 4, 5
"""The last is a run's attachment, or the socket on which the warm pytest is asked for forks."""
MAX_MESSAGE = 2000
MAX_FRAMES = 32
_IS_FUNCTION = 1  # CO_OPTIMIZED, which would otherwise cost every run the import of `inspect`.
OUR_CODE = ("<guest>", "/tmp/.repairgym/")
_ENCODER = json.JSONEncoder()


class Tracer:
    """Records the lines of the task's own files that run."""

    def __init__(self, is_wanted: bool) -> None:
        self.is_wanted = is_wanted
        self._lines: Dict[str, Set[int]] = {}
        self._line_tracers: Dict[str, Any] = {}

    def start(self) -> None:
        if self.is_wanted:
            import threading

            for lines in list(self._lines.values()):
                lines.clear()
            threading.settrace(self._trace)
            sys.settrace(self._trace)

    def stop(self) -> Optional[Dict[str, List[int]]]:
        if not self.is_wanted:
            return None
        sys.settrace(None)
        return {path[len(ROOT) :]: sorted(lines) for path, lines in list(self._lines.items()) if lines}

    @contextmanager
    def paused(self) -> Iterator[None]:
        is_tracing = sys.gettrace() == self._trace
        if is_tracing:
            sys.settrace(None)
        yield
        if is_tracing:
            sys.settrace(self._trace)

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        """Python calls this at each call, and what it returns at each line, so both do as little as they can."""
        if frame.f_trace is not None:  # A generator is resuming. Reading its code again would call every audit hook.
            return frame.f_trace
        code = frame.f_code
        try:
            tracer = self._line_tracers[code.co_filename]
        except KeyError:
            tracer = self._line_tracers[code.co_filename] = self._line_tracer(code.co_filename)
        return tracer if tracer is None or code.co_flags & _IS_FUNCTION else self._trace_top_level

    def _line_tracer(self, path: str) -> Any:
        if not path.startswith(ROOT):
            return None
        add = self._lines.setdefault(path, set()).add

        def trace_function(frame: FrameType, event: str, argument: object) -> Any:
            if event == "line":
                add(frame.f_lineno)
            return trace_function

        return trace_function

    def _trace_top_level(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and frame.f_lineno not in _one_line_functions(frame.f_code):
            self._lines.setdefault(frame.f_code.co_filename, set()).add(frame.f_lineno)
        return self._trace_top_level


@lru_cache(maxsize=8)
def _one_line_functions(code: CodeType) -> Set[int]:
    """The lines of a module or class that hold a whole function. They count when it is called, not when defined."""
    import dis

    inner = [each for each in code.co_consts if isinstance(each, CodeType) and not each.co_name.startswith("<")]
    lines = [{each.co_firstlineno, *(line for _, line in dis.findlinestarts(each) if line)} for each in inner]
    return {min(own) for own in lines if len(own) == 1}


class Reporter:
    """Sends reports to the runner. Only a line that begins with the run's `key` counts as one."""

    def __init__(self, key: str, wants_coverage: bool = False, descriptor: int = REPORT_FD) -> None:
        self._key, self.tracer = key.encode(), Tracer(wants_coverage)
        self._pid, self._descriptor = os.getpid(), descriptor
        # Bound now, because the candidate may replace them.
        self._write, self._encode = os.write, _ENCODER.encode
        self._clock = time.monotonic
        self._began = self._clock()

    def send(self, **record: Any) -> None:
        self._send(self._encode(record))

    def answer(self, text: str) -> None:
        """Sends a call's result, at a fraction of the cost of `send`."""
        self._send('{"answer":' + self._encode(text) + "}")

    def _send(self, record: str) -> None:
        if os.getpid() == self._pid:  # A child that the candidate forked must not report.
            data = b"\n" + self._key + record.encode() + b"\n"
            while data:
                data = data[self._write(self._descriptor, data) :]

    def start(self, name: str) -> None:
        self.send(start=name)
        self._began = self._clock()
        self.tracer.start()

    def finish(
        self,
        name: str,
        status: str,
        error: Optional[BaseException] = None,
        message: str = "",
        remote_frames: Sequence[Any] = (),
        remote_lines: Any = None,
    ) -> None:
        """Reports a test's result. The `remote_` arguments are the evidence from a repair in another process."""
        seconds = self._clock() - self._began
        covered = self.tracer.stop() if self.tracer.is_wanted else remote_lines
        if isinstance(error, MemoryError):
            status = "out_of_memory"
        if error is not None and not message:
            message = describe(error)
        evidence = {"message": message[:MAX_MESSAGE], "frames": _bounded([*frames(error), *remote_frames])}
        self.send(test=name, status=status, seconds=seconds, covered=covered, **evidence)


def read_secret() -> Tuple[str, Any]:
    """The run's key and its job. They can be read only once, so a harness does that before any repair runs."""
    data = os.pread(SECRET_FD, os.fstat(SECRET_FD).st_size, 0).decode()
    os.ftruncate(SECRET_FD, 0)
    os.close(SECRET_FD)
    key, _, job = data.partition("\n")
    return key, json.loads(job or "null")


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
        if (found or path.startswith((ROOT, "<case"))) and not path.startswith(OUR_CODE):
            found.append([path[len(ROOT) :] if path.startswith(ROOT) else path, trace.tb_lineno, code.co_name])
        trace = trace.tb_next
    return _bounded(found)


def _bounded(found: List[List[Any]]) -> List[List[Any]]:
    return found if len(found) <= MAX_FRAMES else found[: MAX_FRAMES // 2] + found[-MAX_FRAMES // 2 :]
