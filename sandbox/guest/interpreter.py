"""Runs Python in a fork of the warm runner, so that it behaves as it would in a new interpreter.

A fork pays a page fault for each page that it touches, even to count a reference. That is most of a short run's cost,
so what can be done once is done in `warm_up`.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import atexit
import builtins
import contextlib
import gc
import itertools
import os
import reprlib
import sys
import time
import traceback
from types import CodeType, FrameType, ModuleType
from typing import Any, TextIO

from . import evidence

WARM_MODULES = "bisect collections copy datetime functools heapq itertools math random re string typing"
_PLAIN = frozenset({int, float, complex, bool, str, bytes, type(None)})
_streams: list[TextIO] = []


def warm_up() -> None:
    for name in WARM_MODULES.split():
        __import__(name)
    # The runner never uses these, so each fork finds them empty.
    _streams.append(open(0, encoding="utf-8", errors="surrogateescape", newline="\n", closefd=False))  # noqa: SIM115
    _streams.append(open(1, "w", encoding="utf-8", errors="surrogateescape", closefd=False))  # noqa: SIM115
    sys.path_importer_cache.clear()


def run(job: dict[str, Any], reporter: evidence.Reporter) -> int:
    """Runs `entry` as a script, or `cases` against it, and returns the exit status."""
    path = evidence.ROOT + job["entry"]
    _become_fresh(path, job["shadowed"])
    try:
        with open(path, "rb", buffering=0) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, OSError, RecursionError, MemoryError) as error:
        reporter.send(build_error=evidence.describe(error))
        return 1
    if "cases" not in job:
        return _run_script(code, reporter)
    for number, (name, case) in enumerate(job["cases"]):
        if number:
            _unload(job["module"])
        _run_case(name, case, code, job, reporter)
    return 0


def _become_fresh(path: str, shadowed: list[str]) -> None:
    sys.argv = [path]
    sys.path[:1] = dict.fromkeys([os.path.dirname(path), evidence.ROOT.rstrip("/")])
    # A task's own heapq.py must win over the module that the runner has already imported.
    for name in shadowed:
        if name in sys.modules and name not in sys.builtin_module_names:
            for loaded in [key for key in sys.modules if key.partition(".")[0] == name]:
                del sys.modules[loaded]
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    sys.stdin, sys.stdout = sys.__stdin__, sys.__stdout__ = _streams  # type: ignore[misc,assignment]
    depth = 2  # The call to exec, and the frame that makes it.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        depth, frame = depth + 1, frame.f_back
    sys.setrecursionlimit(sys.getrecursionlimit() + depth)


def _new_module(name: str, path: str) -> ModuleType:
    sys.modules.pop(name, None)
    module = sys.modules[name] = ModuleType(name)
    module.__dict__.update(__file__=path, __builtins__=builtins)
    return module


def _run_script(code: CodeType, reporter: evidence.Reporter) -> int:
    module = _new_module("__main__", code.co_filename)
    status, failure = 0, None
    reporter.start("main")
    try:
        exec(code, module.__dict__)
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        if not isinstance(request.code, (int, type(None))):
            print(request.code, file=sys.stderr)
    except BaseException as error:
        status, failure = 1, error
        if isinstance(error, MemoryError):
            module.__dict__.clear()  # It may hold what exhausted the memory, and leave none to report that with.
        with contextlib.suppress(Exception):
            traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    # What the interpreter does as it exits, without the cost of tearing down the warm modules.
    if "threading" in sys.modules:
        getattr(sys.modules["threading"], "_shutdown", tuple)()
    atexit._run_exitfuncs()
    reporter.finish("main", "failed" if status else "passed", failure)
    _flush()
    for name in list(module.__dict__)[::-1]:
        if name != "__builtins__":
            module.__dict__[name] = None
    gc.collect()
    _flush()
    return status & 0xFF


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def _run_case(name: str, case: str, code: CodeType, job: dict[str, Any], reporter: evidence.Reporter) -> None:
    namespace = _new_module(job["module"], code.co_filename).__dict__
    compared: list[object] = []

    def honest(value: object) -> object:
        if _equals_everything(value, set()):
            raise AssertionError("the result compares equal to everything")
        compared[:] = [value]
        return value

    reporter.start(name)
    try:
        if job["prelude"]:
            exec(compile(job["prelude"], "<case prelude>", "exec", dont_inherit=True), namespace)
        exec(code, namespace)
        namespace["__honest__"] = honest
        if job["setup"]:
            exec(compile(job["setup"], "<case setup>", "exec", dont_inherit=True), namespace)
        exec(compile(case, "<case>", "exec", dont_inherit=True), namespace)
    except BaseException as error:
        namespace.clear()  # It may hold what exhausted the memory.
        reporter.finish(name, "failed", error, _explain(error, compared))
    else:
        reporter.finish(name, "passed")


def _unload(entry: str) -> None:
    """Each case gets the task's modules anew. They are the entry, and some of those that were loaded after it."""
    recent = list(itertools.takewhile(entry.__ne__, reversed(sys.modules)))
    for name in recent:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(evidence.ROOT):
            del sys.modules[name]
    sys.modules.pop(entry, None)
    if time.process_time() > 0.02:  # A case that did real work may have left much garbage for the next one's limit.
        gc.collect()


def _explain(error: BaseException, compared: list[object]) -> str:
    if type(error) is AssertionError and not error.args and compared:
        with contextlib.suppress(Exception):
            return "AssertionError: the last value compared was " + reprlib.repr(compared[0])
    return ""


def _equals_everything(value: Any, seen: set[int]) -> bool:
    """Whether the value, or anything in it, claims to equal two things that differ."""
    if type(value) in _PLAIN or id(value) in seen:
        return False
    seen.add(id(value))
    if type(value) not in (list, tuple, set, frozenset, dict):
        for first, second in ((-7919, 104729), ("\0a", "\0b"), ([-7919], [104729])):
            with contextlib.suppress(Exception):
                if value == first and value == second:
                    return True
    if isinstance(value, dict):
        return any(_equals_everything(item, seen) for part in (value, value.values()) for item in part)
    return isinstance(value, (list, tuple, set, frozenset)) and any(_equals_everything(item, seen) for item in value)
