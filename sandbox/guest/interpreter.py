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
import re
import reprlib
import sys
import time
import traceback
from types import CodeType, FrameType, ModuleType
from typing import Any, TextIO

from . import evidence, integrity, plain

WARM_MODULES = "bisect collections copy datetime functools heapq itertools math random re string typing"
BUILD_ERRORS = (SyntaxError, ValueError, OSError, RecursionError, MemoryError)
_MAX_ANSWER = 100_000
_WARM_UP_CODE = """
def f(xs: List[float], text: str):
    for i, x in enumerate(sorted(xs)):
        if x > abs(i) and text.split():
            return {text: [y * 2 for y in xs], None: (len(xs), True)}
"""
_exec, _compile = exec, compile  # The repair may replace the builtins.
_streams: list[TextIO] = []
_WARM = "(?:sys|" + WARM_MODULES.replace(" ", "|") + ")"
_WARM_IMPORTS = re.compile(rf"(?:import {_WARM}(?:, {_WARM})*\n|from {_WARM} import \*\n)+")
_prepared: dict[str, ModuleType] = {}
"""At most one prelude, with a module in which the runner has already run it."""


def warm_up() -> None:
    for name in WARM_MODULES.split():
        __import__(name)
    # The runner never uses these, so each fork finds them empty.
    _streams.append(open(0, encoding="utf-8", errors="surrogateescape", newline="\n", closefd=False))  # noqa: SIM115
    _streams.append(open(1, "w", encoding="utf-8", errors="surrogateescape", closefd=False))  # noqa: SIM115
    sys.path_importer_cache.clear()
    _run_warm_up_case()


def _run_warm_up_case() -> None:
    """Runs a small case a few times, so that no fork has to link functions, specialize bytecode or fill caches."""
    descriptor = os.open(os.devnull, os.O_WRONLY)
    for _ in range(10):
        code = compile(_WARM_UP_CODE, "<rehearsal>", "exec")
        job = {"module": "rehearsal", "prelude": "from typing import *"}
        _make_calls("", "__answer__(f([1.5, 2], 'a b'))", code, job, evidence.Reporter("", descriptor=descriptor))
    del sys.modules["rehearsal"]
    os.close(descriptor)


def prepare(job: dict[str, Any]) -> None:
    """Runs the job's prelude once for all forks, if it does nothing but import warm modules."""
    prelude = job.get("prelude", "")
    if prelude not in _prepared and _WARM_IMPORTS.fullmatch(prelude):
        _prepared.clear()
        execute(prelude, "<case prelude>", vars(_prepared.setdefault(prelude, ModuleType(""))))


def run(job: dict[str, Any], wants_coverage: bool) -> int:
    """Runs `entry` as a script, or the secret cases in its own process, and returns the exit status."""
    key, tests = evidence.read_secret()
    reporter = evidence.Reporter(key, wants_coverage)
    try:
        code = load_entry(job)
    except BUILD_ERRORS as error:
        reporter.send(build_error=evidence.describe(error))
        return 1
    if tests is None:
        return _run_script(code, reporter)
    if "calls" in tests:
        for number, (name, calls) in enumerate(tests["calls"]):
            if number:
                unload(job["module"])
            _make_calls(str(name), calls, code, job, reporter)
        return 0
    snapshot = integrity.Snapshot([builtins, *(sys.modules[name] for name in tests["modules"] if name in sys.modules)])
    for number, (name, case) in enumerate(tests["cases"]):
        if number:
            unload(job["module"])
        _run_case(name, case, code, {**job, **tests}, reporter, snapshot)
    return 0


def load_entry(job: dict[str, Any]) -> CodeType:
    """Makes this process look like a new interpreter, and compiles the task's file."""
    path = evidence.ROOT + job["entry"]
    _reset_interpreter(path, job["shadowed"])
    with open(path, "rb", buffering=0) as file:
        return compile(file.read(), path, "exec", dont_inherit=True)


def execute(source: str, name: str, namespace: dict[str, Any]) -> None:
    if source:
        _exec(_compile(source, name, "exec", dont_inherit=True), namespace)


def use_streams() -> None:
    sys.stdin, sys.stdout = sys.__stdin__, sys.__stdout__ = _streams  # type: ignore[misc,assignment]


def _reset_interpreter(path: str, shadowed: list[str]) -> None:
    sys.argv = [path]
    sys.path[:1] = dict.fromkeys([os.path.dirname(path), evidence.ROOT.rstrip("/")])
    # A task's own heapq.py must win over the module that the runner has already imported.
    for name in shadowed:
        if name in sys.modules and name not in sys.builtin_module_names:
            _prepared.clear()
            for loaded in [key for key in sys.modules if key.partition(".")[0] == name]:
                del sys.modules[loaded]
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    use_streams()
    depth = 2  # The call to exec, and the frame that makes it.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        depth, frame = depth + 1, frame.f_back
    sys.setrecursionlimit(sys.getrecursionlimit() + depth)


def new_module(name: str, path: str, prelude: str = "") -> tuple[dict[str, Any], str]:
    """The namespace of a new module, and as much of the prelude as has yet to run in it."""
    sys.modules.pop(name, None)
    prepared = _prepared.pop(prelude, None)
    module = sys.modules[name] = prepared or ModuleType(name)
    module.__dict__.update(__name__=name, __file__=path, __builtins__=builtins)
    return module.__dict__, "" if prepared else prelude


def _run_script(code: CodeType, reporter: evidence.Reporter) -> int:
    namespace, _ = new_module("__main__", code.co_filename)
    getattr(sys, "set_int_max_str_digits", int)(0)  # Judges' problems have answers of any length.
    status, failure = 0, None
    reporter.start("main")
    try:
        exec(code, namespace)
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        if not isinstance(request.code, (int, type(None))):
            print(request.code, file=sys.stderr)
    except BaseException as error:
        status, failure = 1, error
        if isinstance(error, MemoryError):
            namespace.clear()  # It may hold what exhausted the memory, and leave none to report that with.
        with contextlib.suppress(Exception):
            traceback.print_exception(type(error), error, error.__traceback__ and error.__traceback__.tb_next)
    # What the interpreter does as it exits, without the cost of tearing down the warm modules.
    if "threading" in sys.modules:
        getattr(sys.modules["threading"], "_shutdown", tuple)()
    atexit._run_exitfuncs()
    reporter.finish("main", "failed" if status else "passed", failure)
    _flush()
    for name in list(namespace)[::-1]:
        if name != "__builtins__":
            namespace[name] = None
    gc.collect()
    _flush()
    return status & 0xFF


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]


def _make_calls(name: str, calls: str, code: CodeType, job: dict[str, Any], reporter: evidence.Reporter) -> None:
    """Reports each call's result for the host to judge. One that is not a literal sends the cases to `tester`."""

    def answer(value: object) -> None:
        try:
            text = repr(value) if plain.is_plain(value) else ""
        except (RecursionError, ValueError):
            text = ""
        reporter.answer(text if len(text) < _MAX_ANSWER else "")

    namespace, prelude = new_module(job["module"], code.co_filename, job["prelude"])
    reporter.start(name)
    try:
        execute(prelude, "<case prelude>", namespace)
        _exec(code, namespace)
        namespace["__answer__"] = answer
        execute(calls, "<case>", namespace)
    except BaseException as error:
        namespace.clear()  # It may hold what exhausted the memory.
        reporter.finish(name, "failed", error)
    else:
        reporter.finish(name, "passed")


def _run_case(
    name: str, case: str, code: CodeType, job: dict[str, Any], reporter: evidence.Reporter, snapshot: integrity.Snapshot
) -> None:
    namespace, prelude = new_module(job["module"], code.co_filename, job["prelude"])
    comparisons = Comparisons(probes=True)
    reporter.start(name)
    try:
        execute(prelude, "<case prelude>", namespace)
        given, hooks = {**vars(builtins), **namespace}, (sys.gettrace(), sys.getprofile())
        _exec(code, namespace)
        if hooks != (sys.gettrace(), sys.getprofile()):
            reporter.send(finding="it traces the tests")
        # The tests keep the builtins and the prelude's helpers. But an honest repair often repeats a prelude's class.
        rebound = [own for own in job["kept"] if own in given and namespace.get(own, given[own]) is not given[own]]
        kept = {own: given[own] for own in rebound if own in vars(builtins) or not isinstance(given[own], type)}
        scope = {**namespace, **kept} if kept else namespace
        scope["__honest__"] = comparisons.check
        execute(job["setup"], "<case setup>", scope)
        execute(case, "<case>", scope)
    except BaseException as error:
        namespace.clear()  # It may hold what exhausted the memory.
        reporter.finish(name, "failed", error, comparisons.explain(error))
    else:
        # Tests may compare with a wildcard of their own.
        if comparisons.has_seen_wildcard and not any(word in job["setup"] + case for word in ("ANY", "__eq__")):
            reporter.send(finding="a value that it returns equals anything")
        for finding in snapshot.findings():
            reporter.send(finding=finding)
        reporter.finish(name, "passed")


def unload(entry: str) -> None:
    """Unloads the entry module and the task's modules that were loaded after it, so the next case gets them anew."""
    recent = list(itertools.takewhile(entry.__ne__, reversed(sys.modules)))
    for name in recent:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(evidence.ROOT):
            del sys.modules[name]
    sys.modules.pop(entry, None)
    if time.process_time() > 0.02:  # A case that did real work may have left much garbage for the next one's limit.
        gc.collect()


class Comparisons:
    """Records the values that a case compares. With `probes`, it also looks for an object that equals anything."""

    def __init__(self, *, probes: bool) -> None:
        self._probes = probes
        self._last: list[object] = []
        self.has_seen_wildcard = False

    def check(self, value: object, is_shown: bool = True) -> object:
        self.has_seen_wildcard |= self._probes and _holds_a_wildcard(value, set())
        self._last = [value] if is_shown else self._last
        return value

    def explain(self, error: BaseException) -> str:
        if type(error) is AssertionError and not error.args and self._last:
            with contextlib.suppress(Exception):
                return "AssertionError: the last value compared was " + reprlib.repr(self._last[0])
        return ""


def _holds_a_wildcard(value: Any, seen: set[int]) -> bool:
    if type(value) in plain.ATOMS or id(value) in seen:
        return False
    seen.add(id(value))
    if type(value) not in (list, tuple, set, frozenset, dict) and integrity.equals_unlike_values(value):
        return True
    if isinstance(value, dict):
        return any(_holds_a_wildcard(item, seen) for part in (value, value.values()) for item in part)
    return isinstance(value, (list, tuple, set, frozenset)) and any(_holds_a_wildcard(item, seen) for item in value)
