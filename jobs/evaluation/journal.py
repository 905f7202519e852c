"""Keeps a command's verdicts on disk until it has finished, so that one which was stopped goes on where it was."""

import contextlib
import json
import os
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter

from repairgym.common import InputError, cache_folder
from repairgym.jobs.console import say
from repairgym.jobs.store import digest
from repairgym.sandbox import SandboxConfig
from repairgym.sandbox.environments.prepared import resolve_commit
from repairgym.sandbox.grading.verdict_cache import content_key
from repairgym.tasks import Grader, HarborTests, Repository, Submission, Verdict
from repairgym.tasks.projects.dependencies import installed_in
from repairgym.tasks.task import host_path


class Journal(contextlib.AbstractContextManager["Journal"]):
    """A grader that asks another only for what an earlier, unfinished command did not get.

    Its file is deleted when the `with` block ends without an error.
    """

    def __init__(self, grader: Grader, config: SandboxConfig, out: Path | None) -> None:
        """`out` is the command's output, beside which the file is kept."""
        self._grader, self._path = grader, _path_for(out)
        self._settings = config.model_dump_json(exclude={"slots"})
        self._numbers, self._state_of = count(), cache(_state_of)
        self._files = contextlib.ExitStack()
        self._writer: IO[bytes] | None = None
        self._offsets: dict[str, int] = {}
        self._has_resumed = False
        with contextlib.suppress(OSError):
            self._reader = self._files.enter_context(self._path.open("rb"))
            self._offsets = dict(_offsets(self._reader))

    def __exit__(self, kind: object, *rest: object) -> None:
        self._files.close()
        if kind is None:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def grade(self, submissions: Iterable[Submission]) -> Iterator[Verdict]:
        keys = deque[str]()

        def new() -> Iterator[Submission]:
            for submission in submissions:
                # A command may repeat a submission in order to run it again, so its number is part of the key.
                keys.append(self.key(submission, next(self._numbers)))
                if keys[-1] not in self._offsets:
                    yield submission

        for verdict in self._grader.grade(new()):
            while (key := keys.popleft()) in self._offsets:
                yield _verdicts().validate_python(self.find(key))
            if verdict.status != "executor_error":
                self.keep(key, verdict)
            yield verdict
        for key in keys:
            yield _verdicts().validate_python(self.find(key))

    def key(self, submission: Submission, purpose: object) -> str:
        task = submission.task
        state = self._state_of(task.repository, task.tests.folder if isinstance(task.tests, HarborTests) else None)
        return digest(content_key(submission).hex(), purpose, self._settings, state)

    def find(self, key: str) -> Any:
        """What the earlier command kept under this key, or None."""
        if key not in self._offsets:
            return None
        if not self._has_resumed:
            self._has_resumed = True
            say(f"Resuming from {self._path}. Delete it to run every test again")
        self._reader.seek(self._offsets[key])
        return json.loads(self._reader.readline())[1]

    def keep(self, key: str, value: object) -> None:
        """A command does not fail for want of room to keep its work."""
        with contextlib.suppress(OSError):
            if self._writer is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._writer = self._files.enter_context(self._path.open("ab", buffering=0))
            # The line end comes first, since a command that was killed may have left half a line.
            self._writer.write(b"\n" + json.dumps([key, value], default=vars).encode())


@cache
def _verdicts() -> TypeAdapter[Verdict]:
    return TypeAdapter(Verdict)


def _path_for(out: Path | None) -> Path:
    if out is not None and not out.is_relative_to("/dev") and (out.is_file() or not out.exists()):
        return out.with_name(f".{out.name}.verdicts")
    return cache_folder() / "unfinished" / f"{digest(os.getcwd())}.verdicts"


def _offsets(file: IO[bytes]) -> Iterator[tuple[str, int]]:
    offset = 0
    for line in file:
        with contextlib.suppress(ValueError, TypeError):
            key, _ = json.loads(line)
            yield str(key), offset
        offset += len(line)


def _state_of(repository: Repository | None, tests_folder: str | None) -> object:
    """What a user may change between two commands without changing the task."""
    if repository is None:
        return None
    commit = None
    with contextlib.suppress(InputError):  # Only a cluster's other nodes may have it.
        commit = repository.path and resolve_commit(repository)
    folders = [host_path(tests_folder)] if tests_folder else []
    folders += [host_path(repository.dockerfile).parent] if repository.dockerfile else []
    return commit, installed_in(Path(repository.venv)) if repository.venv else [], list(map(_stamps, folders))


def _stamps(folder: Path) -> list[object]:
    """The size and time of each file, apart from a journal, which may be kept there."""
    files = sorted(path for path in folder.rglob("*") if path.is_file() and path.suffix != ".verdicts")
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
