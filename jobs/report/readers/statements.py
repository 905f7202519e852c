"""Reads the stored tasks, and cuts what each asks for to a size that a page can hold."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from repairgym.jobs.report.content import Sample, Statement
from repairgym.jobs.report.samples import MAX_LINE, MAX_TEXT, cut
from repairgym.jobs.report.stored import StoredTask, read_log, validated
from repairgym.tasks import AssertTests, StdioTests, Task

_MAX_TASK_CHARS = 100_000


@dataclass(frozen=True)
class StoredTasks:
    """What a report needs of one tasks.jsonl."""

    shown: dict[str, Task]
    """The tasks that have a sample on the page."""
    digests: dict[str, str]
    """A digest of every task, which tells apart different tasks that have the same id in two runs."""


def read_tasks(path: Path, wanted: Container[str], *, with_digests: bool = False) -> StoredTasks:
    tasks = StoredTasks({}, {})
    for row in read_log(path, StoredTask):
        if row.id in wanted:
            tasks.shown[row.id] = validated(dict(row), Task, str(path))
        if with_digests:
            tasks.digests[row.id] = _digest(row)
    return tasks


def _digest(task: StoredTask) -> str:
    """Digests the tests with the repository, and after a dash the task's own files, if it has any.

    A repository task may have none until its prompt is made, so that part counts only if both of two tasks have it.
    """
    fields = task.model_extra or {}
    repository = fields.get("repository")
    origin = [repository.get("commit"), repository.get("patch")] if isinstance(repository, dict) else None
    parts = filter(None, [[origin, fields.get("tests")], fields.get("files")])
    return "-".join(hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:12] for part in parts)


def statements_of(
    tasks: Mapping[str, Mapping[str, Task]], samples: Sequence[Sample], max_code_chars: int
) -> dict[str, dict[str, Statement]]:
    """The statements of the tasks, by source and id. The tasks share `max_code_chars` equally."""
    limit = min(max_code_chars // max(sum(map(len, tasks.values())), 1), _MAX_TASK_CHARS)
    unmatched: dict[tuple[str, str], set[str]] = defaultdict(set)
    for sample in samples:
        if sample.unmatched:
            unmatched[sample.source, sample.task_id].update(sample.unmatched)
    return {
        source: {key: _statement(task, unmatched.get((source, key), ()), limit) for key, task in own.items()}
        for source, own in tasks.items()
    }


def _statement(task: Task, unmatched: Collection[str], limit: int) -> Statement:
    """Where the code must be cut, the files that a patch failed to match come first."""
    cases: Sequence[str] = ()
    if isinstance(task.tests, AssertTests):
        cases = task.tests.cases
    elif isinstance(task.tests, StdioTests):
        cases = [f"{case.input.rstrip()}\n→ {case.output.rstrip()}" for case in task.tests.cases]
    code = []
    for path, text in sorted(task.shown.items(), key=lambda file: file[0] not in unmatched):
        code.append((path, cut(text, limit)))
        limit = max(limit - len(text), 0)
    numbered = {str(number): cut(case, MAX_LINE) for number, case in enumerate(cases)}
    return Statement(cut(task.description, MAX_TEXT), numbered, code, is_excerpt=task.context is not None)
