"""Reads each test's status from a command's output, as the benchmark's own harness does."""

import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace

from repairgym.common import InfrastructureError, InputError
from repairgym.tasks import CommandTests, Task
from repairgym.tasks.readers.defects4j import FAILURES_FOLLOW, OTHER_TESTS

Parser = Callable[[str], Mapping[str, str]]
OWN_PARSERS = ("r2e_gym", "defects4j")
_TEST_WORD = re.compile(r"[Tt]est|^setUp|^tearDown|\.py$")
_LOGGED_PLACE = re.compile(r"\.py:\d+$")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


def parser_for(task: Task) -> Parser:
    """Raises if the task's parser is not to be had."""
    tests = task.tests
    assert isinstance(tests, CommandTests)
    if tests.log_parser == "r2e_gym":
        return _r2e_gym
    if tests.log_parser == "defects4j":
        return lambda log: _defects4j(log, tests.fail_to_pass)
    try:
        from swebench.harness.log_parsers import PARSER_REGISTRY
    except ImportError:
        raise InfrastructureError("this task needs the `swebench` extra: pip install '.[swebench]'") from None
    if tests.log_parser not in PARSER_REGISTRY:
        raise InputError(f"the swebench package has no parser called {tests.log_parser}")
    # A few parsers choose their rules by the instance.
    return lambda log: dict(PARSER_REGISTRY[tests.log_parser](log, SimpleNamespace(instance_id=task.id, version="")))


def plain_name(name: str) -> str:
    """R2E-Gym's recorded names may have colours, and the start of an error message."""
    return _COLOUR.sub("", name).partition(" - ")[0]


def without_noise(statuses: Mapping[str, str]) -> dict[str, str]:
    """Drops what a parser made of the program's own logging: a line that begins with `ERROR` is not always a test."""
    marks = [mark for mark in ("::", " (") if any(mark in name for name in statuses)]

    def is_noise(name: str) -> bool:
        is_like_a_test = any(mark in name for mark in marks) or _TEST_WORD.search(name)
        return bool(marks) and (not is_like_a_test or _LOGGED_PLACE.search(name) is not None)

    return {name: status for name, status in statuses.items() if status == "PASSED" or not is_noise(name)}


def _r2e_gym(log: str) -> dict[str, str]:
    """Reads pytest's short summary. A test's name is its id without its file, with dots."""
    lines = _COLOUR.sub("", log).partition("short test summary info")[2].splitlines()
    found = ((line.partition(" ")[0], ".".join(line.split("::")[1:])) for line in lines)
    return {plain_name(name): status for status, name in found if status in ("PASSED", "FAILED", "ERROR")}


def _defects4j(log: str, triggers: tuple[str, ...]) -> dict[str, str]:
    """Reads `all_tests` and then `failing_tests`. A failure may name a whole class, whose tests have then not run."""
    started, has_ended, traces = log.partition(FAILURES_FOLLOW)
    if not has_ended:
        return {}
    calls = re.findall(r"^([^\[(\n]+)(?:\[.*\])?\((.+)\)\s*$", started, re.MULTILINE)
    ran, failed = {f"{owner}::{method}" for method, owner in calls}, set(re.findall(r"(?m)^--- (\S+)", traces))
    statuses = {name: "FAILED" if name in failed else "PASSED" for name in triggers if name in ran | failed}
    return statuses | {OTHER_TESTS: "FAILED" if failed - set(triggers) else "PASSED"}
