"""Tries candidates until there are enough tasks, and remembers each trial."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from repairgym.common.errors import InfrastructureError
from repairgym.jobs.datasets.mining.trials import Finding, requiring
from repairgym.jobs.store.jsonl import JsonlCache, digest
from repairgym.tasks.task import Task

UNRUN = "could not be run"
_MAX_BATCH = 256
_MAX_FAILURES_IN_A_ROW = 5


@dataclass(frozen=True)
class Dropped:
    id: str
    reason: str
    detail: str = ""


@dataclass
class Harvest:
    tasks: list[Task] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)


@dataclass(frozen=True)
class Answers:
    values: list[Any]
    """One for each task: what the question gave, or the InfrastructureError that it raised."""
    gave_up: bool


class Workshop:
    """Works on several tasks at a time. What comes of each is stored at once; a failure of ours never is."""

    def __init__(self, folder: Path, num_threads: int, environment: object) -> None:
        self._cache, self._num_threads, self._environment = (
            JsonlCache(folder / "trials.jsonl"),
            num_threads,
            environment,
        )

    def answer(self, title: str, tasks: Sequence[Task], question: Callable[[Task], Any]) -> Answers:
        keys = {task.id: digest(task.model_dump(exclude_defaults=True), self._environment) for task in tasks}
        errors: dict[str, InfrastructureError] = {}
        gave_up = False

        def work(new: list[Task]) -> Iterator[tuple[int, Any]]:
            nonlocal gave_up
            threads, in_a_row = ThreadPoolExecutor(self._num_threads), 0
            waiting = {threads.submit(question, task): index for index, task in enumerate(new)}
            try:
                for future in as_completed(waiting):
                    index = waiting.pop(future)
                    try:
                        yield index, future.result()
                        in_a_row = 0
                    except InfrastructureError as error:
                        errors[new[index].id], in_a_row = error, in_a_row + 1
                        if gave_up := in_a_row == _MAX_FAILURES_IN_A_ROW:
                            errors.update({new[other].id: error for other in waiting.values()})
                            break
            finally:
                threads.shutdown(wait=False, cancel_futures=True)

        values = self._cache.resolve(title, [(keys[task.id], task) for task in tasks], work)
        return Answers([errors.get(task.id) or value for task, value in zip(tasks, values, strict=True)], gave_up)

    def harvest(
        self,
        candidates: Iterable[Task | Dropped],
        trial: Callable[[Task], Finding],
        limit: int | None,
        per_family: int = 1,
        finish: Callable[[Task, Finding], Task] = lambda task, _: task,
    ) -> Harvest:
        """A batch holds no more than could all be kept, so the result is that of trying one at a time."""
        harvest, batch = Harvest(), list[Task]()
        kept: Counter[str] = Counter()

        def settle() -> bool:
            """Whether to go on."""
            title = f"{len(harvest.tasks)} tasks so far; trying"
            answers = self.answer(title, batch, lambda task: vars(trial(task)))
            for task, value in zip(batch, answers.values, strict=True):
                found = Finding(**value) if isinstance(value, dict) else Finding(reason=UNRUN, detail=str(value))
                if found.reason:
                    harvest.dropped.append(Dropped(task.id, found.reason, found.detail))
                else:
                    harvest.tasks.append(finish(requiring(task, found.fail_to_pass, found.pass_to_pass), found))
                    kept[task.family] += 1
            batch.clear()
            return not answers.gave_up and len(harvest.tasks) != limit

        for candidate in candidates:
            if isinstance(candidate, Dropped):
                harvest.dropped.append(candidate)
                continue
            num_siblings = sum(task.family == candidate.family for task in batch)
            if num_siblings and kept[candidate.family] + num_siblings == per_family and not settle():
                break
            if kept[candidate.family] < per_family:
                batch.append(candidate)
                if (len(batch) == _MAX_BATCH or len(harvest.tasks) + len(batch) == limit) and not settle():
                    break
        settle()
        return harvest
