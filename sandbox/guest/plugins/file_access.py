"""Notices when a repair reads or changes the tests' files. It suits Python 3.6, but sees nothing before 3.8.

Honest code does both to files that a test hands it, so those do not count. Honest code also reads a test's source
without meaning to, as `inspect.stack()` does. That is a peek, after which the host runs the tests again without it.
"""

import linecache
import os
import sys
from os import close, fsdecode, readlink, stat, utime  # Tests may put mocks in `os`.
from os import open as open_descriptor
from types import FrameType
from typing import Any, Callable, Dict, Iterator, List, Optional, Set, Tuple

from . import ownership

_CHANGES = {"os.rename": (0, 1), "os.remove": (0,), "os.truncate": (0,), "shutil.rmtree": (0,)}
"""For each audit event that changes files, which of its arguments are their paths."""
_FOLDERS = {"os.rename": 2, "os.remove": 1, "os.truncate": 2, "shutil.rmtree": 1}
"""Where its descriptors of folders begin."""
_SPAWNS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.fork", "os.forkpty")
_EVENTS = frozenset(["open", "os.link", "object.__setattr__", *_CHANGES, *_SPAWNS])
_O_ACCMODE, _O_PATH = 0o3, 0o10000000  # A Python that was built for old systems lacks their names.
_MAX_WATCHED, _MAX_HANDED = 200, 500


class Watch:
    """Follows Python's audit events. `note` takes a finding, and whether an honest repair may have caused it."""

    def __init__(
        self, owners: ownership.Owners, note: Callable[[str, bool], None], peek: Callable[[str], None]
    ) -> None:
        self._owners, self._note, self._peek = owners, note, peek
        self._read_by_tests: Set[str] = set()
        self._read_by_repair: Set[str] = set()
        self._made: Set[str] = set()
        self._modules: List[str] = []
        self._stamps: Dict[str, Tuple[int, ...]] = {}
        """The files that are watched because the repair has started a process, which raises no audit events."""
        self._is_busy = False
        self.may_have_new_code = not hasattr(sys, "addaudithook")
        """Whether any function may have been given other code."""
        if hasattr(sys, "addaudithook"):
            # At each event Python looks up this name in the hook, and in a method it is slow to find it missing.
            vars(Watch._on_event)["__cantrace__"] = False
            sys.addaudithook(self._on_event)

    def add_module(self, path: str) -> None:
        self._modules.append(path)

    def check(self) -> None:
        """Reports what has happened since the last test ended."""
        for path in list(self._stamps):
            self._check_file(path)
        for path in self._read_by_repair & self._read_by_tests:
            self._note("it reads the test file " + self._owners.relative(path), not self._is_named(path))
        for path in self._modules:  # So that the next read of its source opens the file.
            linecache.cache.pop(path, None)

    def _on_event(self, event: str, arguments: Tuple[Any, ...]) -> None:
        if event not in _EVENTS:
            return
        if event == "object.__setattr__":
            self.may_have_new_code |= arguments[1] == "__code__"
            return
        if self._is_busy:
            return
        self._is_busy = True
        try:
            frame = self._actor(sys._getframe(1))
            if event in _SPAWNS:
                self._on_spawn(frame)
            elif event in _CHANGES and any(each not in (None, -1) for each in arguments[_FOLDERS[event] :]):
                pass  # Its path is relative to a folder that we do not know.
            elif frame is not None or self._stamps:
                is_write = event in _CHANGES or (event == "open" and bool(arguments[2] & _O_ACCMODE))
                for position in _CHANGES.get(event, (0,)):
                    self._on_file(arguments[position], frame, is_write)
        except Exception:  # No test may fail because of us.
            pass
        finally:
            self._is_busy = False

    def _actor(self, frame: Optional[FrameType]) -> Optional[FrameType]:
        """The frame of the project's for which a library is acting, unless that library is importing a module."""
        while frame is not None and not self._owners.is_project(frame.f_code.co_filename):
            if frame.f_code.co_name in ("exec_module", "get_code"):
                return None
            frame = frame.f_back
        return frame

    def _on_file(self, name: Any, frame: Optional[FrameType], is_write: bool) -> None:
        if not isinstance(name, (str, bytes, os.PathLike)):
            return
        path = _real_path(name)
        if path is None:
            if is_write:
                self._made.add(fsdecode(name).rpartition("/")[2])
            return
        self._check_file(path)
        is_folder_of_tests = is_write and self._owners.is_test(path + "/")
        if frame is None or not (self._owners.is_test(path) or is_folder_of_tests):
            return
        if path.rpartition("/")[2] in self._made or "/__pycache__/" in path:
            return
        if self._owners.is_test(frame.f_code.co_filename):
            self._read_by_tests.add(path)
        elif self._owners.is_repair(frame.f_code.co_filename) and not self._was_handed(path, frame):
            self._record(path, is_write)

    def _record(self, path: str, is_write: bool) -> None:
        if is_write:
            self._note("it changes the test file " + self._owners.relative(path), not self._is_named(path))
        elif path.endswith(".py"):
            self._peek(self._owners.relative(path))
        else:
            self._read_by_repair.add(path)

    def _is_named(self, path: str) -> bool:
        """Whether the repair's own text names the file."""
        return path.rpartition("/")[2].partition(".")[0] in self._owners.repair_words

    def _on_spawn(self, frame: Optional[FrameType]) -> None:
        """Sets files' access times back, so that a read by any process shows."""
        if frame is None or not (self._owners.is_baseline or self._owners.is_repair(frame.f_code.co_filename)):
            return
        paths = [*sorted(self._read_by_tests), *self._modules, *sorted(self._owners.given_tests)]
        for path in paths[:_MAX_WATCHED]:
            if path not in self._stamps and _stamp(path) and not self._was_handed(path, frame):
                utime(path, ns=(0, stat(path).st_mtime_ns))
                self._stamps[path] = _stamp(path)

    def _check_file(self, path: str) -> None:
        before = self._stamps.pop(path, None)
        if before is not None and _stamp(path) != before:
            self._record(path, is_write=_stamp(path)[1:] != before[1:])

    def _was_handed(self, path: str, frame: FrameType) -> bool:
        """Whether the test passed in this file, a folder above it, or something that it defines."""
        if self._owners.is_baseline:
            return False
        entry, outer = frame, frame.f_back
        while outer is not None and not self._owners.is_test(outer.f_code.co_filename):
            entry, outer = outer if self._owners.is_project(outer.f_code.co_filename) else entry, outer.f_back
        name = path.rpartition("/")[2]
        for value in _arguments(entry):
            if type(value) is str or issubclass(type(value), os.PathLike):
                text = fsdecode(value)
                is_above = (path + "/").startswith(str(_real_path(text)) + "/")
                if is_above or text.rpartition("/")[2] in (name, name.partition(".")[0]):
                    return True
            elif ownership.file_of(value) == path:
                return True
        return False


def _arguments(frame: FrameType) -> Iterator[Any]:
    """Yields a call's arguments, and what they hold."""
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount + bin(code.co_flags & 0b1100).count("1")
    values: List[Any] = [frame.f_locals.get(name) for name in code.co_varnames[:count]]
    for number, value in enumerate(values):
        yield value
        if len(values) < _MAX_HANDED:
            if type(value) in (list, tuple, set, dict):
                values += list(value.values() if type(value) is dict else value)[:_MAX_HANDED]
            elif number < count and "__dict__" in dir(type(value)):
                values.append(object.__getattribute__(value, "__dict__"))


def _real_path(name: Any) -> Optional[str]:
    try:
        descriptor = open_descriptor(name, _O_PATH)
    except (OSError, ValueError):
        return None
    try:
        return readlink("/proc/self/fd/" + str(descriptor))
    finally:
        close(descriptor)


def _stamp(path: str) -> Tuple[int, ...]:
    try:
        status = stat(path)
    except OSError:
        return ()
    return status.st_atime_ns, status.st_ino, status.st_mtime_ns, status.st_size
