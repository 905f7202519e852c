"""Keeps a command's verdicts on disk until it has finished, so that one which was stopped goes on where it was."""

import contextlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from repairgym.common import InputError, cache_folder
from repairgym.common.schema import validating
from repairgym.jobs.console import say
from repairgym.jobs.store import JsonlCache, digest
from repairgym.sandbox import SandboxConfig
from repairgym.sandbox.environments.prepared import resolve_commit
from repairgym.sandbox.verdict_cache import content_key
from repairgym.tasks import Grader, HarborTests, Repository, Submission, Verdict
from repairgym.tasks.projects.dependencies import installed_in
from repairgym.tasks.task import host_path

_VERDICT = TypeAdapter(Verdict)


class Journal(contextlib.AbstractContextManager["Journal"]):
    """A grader that asks another only for what an earlier, unfinished command did not get.

    Its file is deleted when the `with` block ends without an error.
    """

    def __init__(self, grader: Grader, config: SandboxConfig, out: Path | None) -> None:
        """`out` is the command's output, beside which the file is kept."""
        self._grader, self._path = grader, _path_for(out)
        self._settings = config.model_dump_json(exclude={"slots"})
        self._numbers, self._state_of = count(), cache(_state_of)
        self._has_resumed = False
        self._rows: JsonlCache | None = None
        with contextlib.suppress(OSError):  # A command does not fail for want of a place to keep its work.
            self._rows = JsonlCache(self._path)

    def __exit__(self, kind: object, *rest: object) -> None:
        if kind is None:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def grade(self, submissions: Iterable[Submission]) -> Iterator[Verdict]:
        waiting = deque[tuple[str, bool]]()
        """The key of each submission whose verdict has not been yielded, and whether that verdict was kept."""

        def new() -> Iterator[Submission]:
            for submission in submissions:
                # A command may repeat a submission in order to run it again, so its number is part of the key.
                key = self.key(submission, next(self._numbers))
                was_kept = key in (self._rows or ())
                waiting.append((key, was_kept))
                if not was_kept:
                    yield submission

        for verdict in self._grader.grade(new()):
            key, was_kept = waiting.popleft()
            while was_kept:
                yield self._kept_verdict(key)
                key, was_kept = waiting.popleft()
            if verdict.status != "executor_error":
                self.keep(key, asdict(verdict))
            yield verdict
        for key, _ in waiting:
            yield self._kept_verdict(key)

    def key(self, submission: Submission, purpose: object) -> str:
        task = submission.task
        state = self._state_of(task.repository, task.tests.folder if isinstance(task.tests, HarborTests) else None)
        return digest(content_key(submission).hex(), purpose, self._settings, state)

    def find(self, key: str) -> Any:
        """What was kept under this key, or None."""
        if self._rows is None or key not in self._rows:
            return None
        if not self._has_resumed:
            self._has_resumed = True
            say(f"Resuming from {self._path}. Delete it to run every test again")
        return self._rows[key].get("value")

    def keep(self, key: str, value: object) -> None:
        if self._rows is not None:
            with contextlib.suppress(OSError):
                self._rows.append({"key": key, "value": value})

    def _kept_verdict(self, key: str) -> Verdict:
        with validating(f"{self._path} is damaged; delete it, and its tests are run again. In a verdict"):
            return _VERDICT.validate_python(self.find(key))


def _path_for(out: Path | None) -> Path:
    if out is not None and not out.is_relative_to("/dev") and (out.is_file() or not out.exists()):
        return out.with_name(f".{out.name}.verdicts")
    return cache_folder() / "unfinished" / f"{digest(os.getcwd())}.verdicts"


def _state_of(repository: Repository | None, tests_folder: str | None) -> object:
    """What a user may change between two commands without changing the task."""
    if repository is None:
        return None
    commit = None
    with contextlib.suppress(InputError):  # Only a cluster's other nodes may have it.
        commit = repository.path and resolve_commit(repository)
    packages = installed_in(Path(repository.venv)) if repository.venv else []
    folders = [host_path(tests_folder)] if tests_folder else []
    if repository.dockerfile:
        folders.append(host_path(repository.dockerfile).parent)
    return commit, packages, list(map(_stamps, folders))


def _stamps(folder: Path) -> list[object]:
    """The size and time of each file, apart from a journal, which may be kept there."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".verdicts")
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
