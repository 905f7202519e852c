"""Runs programs for the steps of a data set, and caches the results in its folder."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from repairgym.jobs.evaluation.graders import open_grader
from repairgym.jobs.store import JsonlCache, digest
from repairgym.sandbox import SandboxConfig
from repairgym.tasks import Patch, Status, Submission, Task

_MAX_OUTPUT = 1 << 16


@dataclass(frozen=True)
class Result:
    """A program's status, and whether it passed each test."""

    status: Status
    passes: list[bool]


class Runner:
    """Runs whole programs on tests, and caches the results. A sandbox starts only if there is something new to run."""

    def __init__(self, folder: Path, sandbox: SandboxConfig, address: str | None = None) -> None:
        self._cache, self._sandbox, self._address = JsonlCache(folder / "runs.jsonl"), sandbox, address

    def judge(self, title: str, tasks: Sequence[Task]) -> list[Result]:
        """Tests each task's files as they are. After one timeout, a task's other tests are not run."""
        return [Result(**value) for value in self._resolve(title, tasks, None)]

    def outputs(self, title: str, tasks: Sequence[Task], repeat: int) -> list[list[str | None]]:
        """What each test printed; None if it crashed, met a limit or printed too much. A new `repeat` runs it anew."""
        return self._resolve(title, tasks, repeat)

    def _resolve(self, title: str, tasks: Sequence[Task], repeat: int | None) -> list[Any]:
        def work(new: list[Task]) -> Iterator[tuple[int, Any]]:
            config = self._sandbox.model_copy(update={"max_timeouts": 1 if repeat is None else None, "cache_size": 0})
            with open_grader(config, new, self._address) as grader:
                verdicts = grader.grade(Submission(task, Patch(), keep_output=repeat is not None) for task in new)
                for index, verdict in enumerate(verdicts):
                    verdict.or_raise(new[index])
                    if repeat is None:
                        yield index, asdict(Result(verdict.status, [test.status == "passed" for test in verdict.tests]))
                    else:
                        yield index, [t.output if len(t.output or "") <= _MAX_OUTPUT else None for t in verdict.tests]

        what_runs = {"language", "files", "tests", "limits", "compile_flags"}
        contents = (task.model_dump(include=what_runs, exclude={"tests": {"held_back"}}) for task in tasks)
        keys = (digest(content, self._sandbox.image, repeat) for content in contents)
        return self._cache.resolve(title, list(zip(keys, tasks, strict=True)), work)
