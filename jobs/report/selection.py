"""Chooses the samples that a page holds, when the folders have more than fit."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from repairgym.jobs.report.stored import StoredRow, StoredSample, count_lines, read_log

_MAX_BYTES = 200 << 20
"""The most bytes of stored samples to include. A browser cannot read a page many times larger."""
_MAX_CODE_CHARS = 40 << 20


@dataclass(frozen=True)
class Allowance:
    """What each run may put on the page."""

    task_ids: frozenset[str]
    """The tasks whose evaluated replies it holds. They are the same for every stage of every run."""
    max_samples: int
    """This and `max_bytes` limit its training samples."""
    max_bytes: int
    max_code_chars: int
    """How much of its tasks' code it holds."""


def allot(replies: Sequence[Path], training: Sequence[Path], num_runs: int, max_samples: int) -> Allowance:
    """Divides a page among files of evaluated `replies` and of `training` samples.

    The replies may fill half of it, and whatever the training samples leave. The runs share the rest equally.
    """
    sizes = [(count_lines(path), path.stat().st_size) for path in training if path.is_file() and path.stat().st_size]
    count_limit = max(max_samples // 2, max_samples - sum(count for count, _ in sizes))
    byte_limit = max(_MAX_BYTES // 2, _MAX_BYTES - sum(size for _, size in sizes))
    task_ids, count, size = _choose_tasks(replies, count_limit, byte_limit)
    shares = (max_samples - count) // max(len(sizes), 1), (_MAX_BYTES - size) // max(len(sizes), 1)
    return Allowance(task_ids, *shares, _MAX_CODE_CHARS // num_runs)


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


class GroupSelection:
    """Chooses whole groups of training samples, evenly spaced through their file."""

    def __init__(self, path: Path, allowance: Allowance) -> None:
        num_lines, num_bytes = (count_lines(path), path.stat().st_size) if path.is_file() else (0, 0)
        self._share = min(allowance.max_samples / max(num_lines, 1), allowance.max_bytes / max(num_bytes, 1))
        self.num_seen = self._num_kept = 0

    def choose(self, rows: Iterable[StoredSample]) -> Iterator[tuple[StoredSample, int]]:
        """Yields each chosen sample with its number among all those of its step and task."""
        for _, of_step in groupby(rows, lambda row: (row.stage, row.step)):
            numbers = Counter[str]()
            for task_id, own in groupby(of_step, lambda row: row.task_id):
                group = [(row, number) for number, row in enumerate(own, numbers[task_id])]
                numbers[task_id] += len(group)
                self.num_seen += len(group)
                if self._num_kept + len(group) <= self._share * self.num_seen:
                    self._num_kept += len(group)
                    yield from group
