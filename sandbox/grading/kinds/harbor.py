"""Harbor's tasks: the script `solve.sh` runs in a new container, and then the verifier judges what it has left."""

import json
import math
from dataclasses import replace
from itertools import islice
from pathlib import Path

from repairgym.common import as_input_error
from repairgym.sandbox.containers.command import Command, Outcome
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.reports import unfinished_result
from repairgym.tasks import HarborTests, TestResult
from repairgym.tasks.readers.harbor import SCRIPT, SOLUTION_FOLDER
from repairgym.tasks.task import host_path

_NAME, _LOGS = "reward", "/logs/verifier"
_MAX_MB, _MAX_FILES = 256, 20_000
_SOLVE = f"bash {SOLUTION_FOLDER}/{SCRIPT} </dev/null >/dev/null 2>&1; rm -rf /tests {_LOGS}"
"""The script runs before the tests are there, and a reward that it has written itself is removed."""


def run(candidate: Candidate, tests: HarborTests) -> list[TestResult]:
    with as_input_error(f"cannot read the tests in {tests.folder}", OSError, ValueError):
        blobs = _test_files(host_path(tests.folder))
    limits, rewards = candidate.task.limits, (f"{_LOGS}/reward.txt", f"{_LOGS}/reward.json")
    solve = Command(("sh", "-c", _SOLVE), files=candidate.files, limits=limits)
    verify = ("sh", "-c", f"mkdir -p {_LOGS}; bash /tests/test.sh")
    outcome = candidate.slot.run_in_turn(
        [solve, Command(verify, blobs=blobs, env=tests.env, limits=limits, collect=rewards)], candidate.environment
    )
    ending = unfinished_result(_NAME, outcome)
    if outcome.limit is not None:
        return [ending]
    if math.isnan(reward := _reward(outcome)):
        return [replace(ending, message=f"the verifier wrote no reward; {ending.message}")]
    return [TestResult(_NAME, "passed" if reward >= 1 else "failed", ending.seconds, f"the reward is {reward:g}")]


def _test_files(folder: Path) -> dict[str, bytes]:
    (folder / "test.sh").stat()
    entries = list(islice(folder.rglob("*"), _MAX_FILES + 1))
    paths = list(filter(Path.is_file, entries))
    if len(entries) > _MAX_FILES or sum(path.stat().st_size for path in paths) > _MAX_MB << 20:
        raise ValueError(f"the folder holds more than {_MAX_MB} MB or {_MAX_FILES:,} files")
    return {f"/tests/{path.relative_to(folder)}": path.read_bytes() for path in paths}


def _reward(outcome: Outcome) -> float:
    """A number, or in JSON the one called `reward`, or else the least of several. NaN if there is none."""
    try:
        found = json.loads(next(iter(outcome.collected.values())))
        return float(found.get(_NAME, min(found.values())) if isinstance(found, dict) else found)
    except (StopIteration, ValueError, TypeError, RecursionError):
        return math.nan
