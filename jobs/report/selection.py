"""Chooses the samples that a page holds, when the folders have more than fit."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from repairgym.jobs.report.stored import StoredRow, StoredSample, read_log

_MAX_BYTES = 200 << 20
"""The most bytes of stored samples to include. A browser cannot read a page many times larger."""
_MAX_CODE_CHARS = 40 << 20


@dataclass(frozen=True)
class Allowance:
    """What each run may put on the page."""

    task_ids: frozenset[str]
    """The tasks whose evaluated replies it holds. They are the same for every stage of every run."""
    training: dict[Path, float]
    """The share that it holds of each file of training samples."""
    max_code_chars: int
    """How much of its tasks' code it holds."""


def allot(replies: Sequence[Path], training: Sequence[Path], num_runs: int, max_samples: int) -> Allowance:
    """Divides a page among files of evaluated `replies` and of `training` samples.

    The replies may fill half of it, and whatever the training samples leave. The runs share the rest equally.
    """
    sizes = {path: (_count_lines(path), path.stat().st_size) for path in training if path.is_file()}
    sizes = {path: (count, size) for path, (count, size) in sizes.items() if size}
    count_limit = max(max_samples // 2, max_samples - sum(count for count, _ in sizes.values()))
    byte_limit = max(_MAX_BYTES // 2, _MAX_BYTES - sum(size for _, size in sizes.values()))
    task_ids, num_replies, num_bytes = _choose_tasks(replies, count_limit, byte_limit)
    shares = {
        path: min((max_samples - num_replies) / max(count, 1), (_MAX_BYTES - num_bytes) / size) / len(sizes)
        for path, (count, size) in sizes.items()
    }
    return Allowance(task_ids, shares, _MAX_CODE_CHARS // num_runs)


def _count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(line.endswith(b"\n") for line in file)


def _choose_tasks(files: Sequence[Path], max_count: int, max_bytes: int) -> tuple[frozenset[str], int, int]:
    """Takes tasks in a fixed, shuffled order, each with all its replies. Also returns their count and bytes."""
    counts, sizes = Counter[str](), Counter[str]()
    for path in files:
        own = Counter(row.task_id for row in read_log(path, StoredRow))
        mean_size = path.stat().st_size // own.total() if own else 0
        counts.update(own)
        sizes.update({task_id: count * mean_size for task_id, count in own.items()})
    chosen, count, size = set(), 0, 0
    for task_id in sorted(counts, key=lambda task_id: hashlib.sha256(ascii(task_id).encode()).digest()):
        if count + counts[task_id] <= max_count and size + sizes[task_id] <= max_bytes:
            chosen.add(task_id)
            count, size = count + counts[task_id], size + sizes[task_id]
    return frozenset(chosen), count, size


def choose_groups(rows: Iterable[StoredSample], share: float) -> Iterator[StoredSample]:
    """Yields whole groups, evenly spaced. Each sample gets its number among all those of its step and task."""
    num_seen = num_kept = 0
    for _, of_step in groupby(rows, lambda row: (row.stage, row.step)):
        numbers = Counter[str]()
        for task_id, own in groupby(of_step, lambda row: row.task_id):
            group = list(enumerate(own, numbers[task_id]))
            numbers[task_id] += len(group)
            num_seen += len(group)
            if num_kept + len(group) <= share * num_seen:
                num_kept += len(group)
                yield from (row.model_copy(update={"sample": number}) for number, row in group)
