"""The pytest plugin that counts how often each test calls each of the project's functions. It suits Python 3.6.

The host uses the counts to find the tests that a change can affect. Before Python 3.8 there are no audit events to
show which files a test reads and whether it starts a process, so nothing is reported.
"""

import linecache
import os
import sys
import threading
from os.path import realpath  # Tests may put mocks in `os`.
from types import CodeType, FrameType
from typing import Any, Dict, Iterator, List, Optional, Tuple

import pytest

from .. import evidence

_READ = 0
"""The line under which a read of a file's source is counted. No function starts there."""
_SPAWNS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.forkpty", "os.exec")
_STARTS_A_PROCESS = "multiprocessing/process.py"
_ASKS_THE_SYSTEM = ("/platform.py", "/ctypes/util.py", "/uuid.py")
"""These standard modules start programs such as `uname`, which run none of the project."""
_LOADERS = ("get_code", "_rewrite_test")
_IS_FUNCTION = 1  # CO_OPTIMIZED.


class CallCounter:
    """Reports the calls of each test, and under an empty name those that come before the first test."""

    def __init__(self, is_reversed: bool, reporter: evidence.Reporter) -> None:
        from _lsprof import Profiler

        self._is_reversed, self._reporter = is_reversed, reporter
        self._name, self._has_spawned = "", False
        self._counts: Dict[Tuple[str, int], int] = {}
        self._paths: Dict[str, Optional[str]] = {}
        self._profiler = Profiler(subcalls=False, builtins=False)
        sys.addaudithook(self._on_event)
        threading.setprofile(self._on_call_in_thread)
        self._profiler.enable(subcalls=False, builtins=False)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: List[Any]) -> None:
        if self._is_reversed:
            items.reverse()

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: Any) -> Iterator[None]:
        self._report()
        self._name = item.nodeid
        linecache.clearcache()  # So that each test that wants a file's source opens it.
        yield

    def pytest_sessionfinish(self) -> None:
        self._report()

    def _report(self) -> None:
        """Sends what has been counted since the last report. A test that took over the profiler has no report."""
        current: object = sys.getprofile()
        is_complete = sys.version_info >= (3, 12) or current is self._profiler
        self._profiler.disable()
        for entry in self._profiler.getstats():
            if isinstance(entry.code, CodeType):
                self._count(entry.code, entry.callcount)
        if is_complete:
            calls = [[path, line, count] for (path, line), count in list(self._counts.items())]
            self._reporter.send(calls_of=self._name, calls=calls, has_spawned=self._has_spawned)
        self._counts, self._has_spawned = {}, False
        self._profiler.clear()
        self._profiler.enable(subcalls=False, builtins=False)

    def _count(self, code: CodeType, count: int) -> None:
        path = self._relative(code.co_filename)
        if path is not None and code.co_flags & _IS_FUNCTION:
            self._counts[path, code.co_firstlineno] = self._counts.get((path, code.co_firstlineno), 0) + count
        elif code.co_name == "start" and code.co_filename.endswith(_STARTS_A_PROCESS):
            self._has_spawned = True

    def _relative(self, filename: str) -> Optional[str]:
        """The path of a file of the project, or None for any other."""
        if filename not in self._paths:
            path = realpath(filename) if filename.endswith(".py") else ""
            self._paths[filename] = path[len(evidence.ROOT) :] if path.startswith(evidence.ROOT) else None
        return self._paths[filename]

    def _on_call_in_thread(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            self._count(frame.f_code, 1)

    def _on_event(self, event: str, arguments: Tuple[Any, ...]) -> None:
        if event in _SPAWNS:
            self._has_spawned |= not (_is_ours(sys._getframe(1)) or _asks_the_system(sys._getframe(1)))
        elif event == "open" and isinstance(arguments[0], (str, bytes, os.PathLike)):
            path = self._relative(os.fsdecode(arguments[0]))
            if path is not None and not _is_loading(sys._getframe(1)):
                self._counts[path, _READ] = 1


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(evidence.OUR_CODE)


def _asks_the_system(frame: Optional[FrameType]) -> bool:
    while frame is not None and frame.f_code.co_filename.endswith("/subprocess.py"):
        frame = frame.f_back
    standard = os.path.dirname(os.__file__)
    return frame is not None and frame.f_code.co_filename in [standard + path for path in _ASKS_THE_SYSTEM]


def _is_loading(frame: Optional[FrameType]) -> bool:
    """Whether a file is being opened to import it, or by the harness."""
    if frame is not None and _is_ours(frame):
        return True
    while frame is not None and not frame.f_code.co_filename.startswith(evidence.ROOT):
        if frame.f_code.co_name in _LOADERS:
            return True
        frame = frame.f_back
    return False


def plugins(order: Optional[str], reporter: evidence.Reporter) -> List[CallCounter]:
    """The plugin, if the job asks for counts with the tests in an `order`, and if this Python can give them."""
    if order is None or not hasattr(sys, "addaudithook"):
        return []
    try:
        return [CallCounter(order == "reversed", reporter)]
    except ImportError:
        return []
