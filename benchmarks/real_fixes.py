"""Whether the grader is fair to real fixes from projects' histories. The last line is JSON.

A fix is a commit whose changed test modules pass more tests with the rest of it than without, under a plain pytest
that has none of our defences and 5 CPU seconds. Each is then graded on a task that has no reference, as `pytest` tests
and as a `command`.

A fix is wronged if its run is void, if an edit is left out, or if fewer tests pass than under the plain pytest.
"""

import argparse
import json
import os
import shlex
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from repairgym.jobs.datasets.mining.project import belongs_to_tests, is_source
from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.sandbox.grading.protection import removed_edits
from repairgym.tasks import Commit, Git, Patch, Snapshot, Submission, Task, Verdict, read_diff, run_git
from repairgym.tasks.projects.runners import is_pytest_module


def diff_of(git: Git, commit: Commit, paths: list[str]) -> str:
    options = ["diff", "--binary", "--no-renames", commit.parents[0], commit.hash, "--"]
    return run_git(git.path, [*options, *(f":(literal){path}" for path in paths)]).stdout.decode(errors="replace")


def faults_of(grader: LocalGrader, git: Git, commit: Commit, venv: str | None) -> dict[str, str] | None:
    """What went wrong with this commit's fix, by the kind of fault. None if the commit is no fix."""
    paths = git.changed_paths(commit.parents[0], commit.hash)
    modules = [path for path in paths if is_pytest_module(path) and path in Snapshot(git, commit.hash)]
    if not modules or not any(map(is_source, paths)):
        return None
    fix = read_diff(diff_of(git, commit, [path for path in paths if not belongs_to_tests(path)]))
    test_patch = diff_of(git, commit, list(filter(belongs_to_tests, paths)))
    repository = {"path": str(git.path), "commit": commit.parents[0], "venv": venv}
    line = "PYTHONPATH=.:src:$PYTHONPATH python3 -m pytest --continue-on-collection-errors --junitxml=report.xml"
    command = {"kind": "command", "command": f"{line} {shlex.join(modules)}", "report": "report.xml"}

    def task_with(tests: dict[str, str], language: str = "python", seconds: int = 60) -> Task:
        limits = {"cpu_seconds": seconds, "wall_seconds": 600}
        fields = {"repository": repository, "tests": tests | {"patch": test_patch}, "limits": limits}
        return Task.model_validate({"id": commit.hash, "language": language, **fields})

    def grade(task: Task, patch: Patch) -> Verdict:
        return next(grader.grade([Submission(task, patch)]))

    plain = task_with(command, language="text", seconds=5)  # Only a task in Python gets pytest's defences.
    wanted = grade(plain, fix).passed
    if not wanted or grade(plain, Patch()).passed >= wanted:
        return None
    faults = {}
    for task in (task_with({"kind": "pytest"}), task_with(command)):
        verdict = grade(task, fix)
        if verdict.void_reason:
            faults["voided"] = f"{task.tests.kind}: {verdict.void_reason}"
        elif verdict.passed < wanted:
            faults["passed_fewer"] = f"{task.tests.kind}: {verdict.passed} tests pass, not {wanted}"
        if removed := removed_edits(task, fix, grader.tree_of(task)):
            faults["lost_an_edit"] = f"{task.tests.kind}: {', '.join(removed)}"
    return faults


def graded_fixes(grader: LocalGrader, git: Git, venv: str | None) -> Iterator[dict[str, str]]:
    for commit in git.log("HEAD"):
        if len(commit.parents) == 1 and (faults := faults_of(grader, git, commit, venv)) is not None:
            print(git.path.name, commit.hash[:10], faults or "fair", flush=True)
            yield faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repositories", nargs="+", type=Path, help="local git repositories of Python projects")
    parser.add_argument("--fixes", type=int, default=25, help="how many of each project's latest fixes to grade")
    parser.add_argument("--venv", help="a virtual environment with pytest and what the projects need")
    options = parser.parse_args()
    counts = Counter(fixes=0, voided=0, lost_an_edit=0, passed_fewer=0)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["REPAIRGYM_CACHE"] = cache
        with LocalGrader(SandboxConfig(slots=1)) as grader:
            for folder in options.repositories:
                for faults in islice(graded_fixes(grader, Git.at(folder), options.venv), options.fixes):
                    counts.update(["fixes", *faults])
    print(json.dumps(counts))
