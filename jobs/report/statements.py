"""Reads the stored tasks, and cuts what each asks for to a size that a page can hold."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from pathlib import Path

from repairgym.jobs.report.content import Sample, Statement
from repairgym.jobs.report.stored import StoredTask, read_log, validated
from repairgym.tasks import AssertTests, StdioTests, Task

MAX_TEXT, MAX_LINE = 12_000, 600
_MAX_TASK_CHARS = 100_000


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… and {len(text) - limit:,} more characters"


def read_tasks(folder: Path, wanted: Container[str], *, with_digests: bool) -> tuple[dict[str, Task], dict[str, str]]:
    """The wanted tasks, and a digest of every task, which tells apart different tasks that have one id in two runs."""
    path, tasks, digests = folder / "tasks.jsonl", {}, {}
    for row in read_log(path, StoredTask):
        if row.id in wanted:
            tasks[row.id] = validated(dict(row), Task, str(path))
        if with_digests:
            digests[row.id] = _digest(row)
    return tasks, digests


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
