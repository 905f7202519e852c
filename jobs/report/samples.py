"""Chooses the samples that a page holds, and cuts each to a size that can be read."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import TypeVar

from repairgym.jobs.report.content import AgentTurn, DiffLine, Sample, Statement
from repairgym.jobs.report.stored import StoredReply, StoredSample, count_lines
from repairgym.tasks import AssertTests, StdioTests, Task

_Row = TypeVar("_Row", StoredSample, StoredReply)
_MAX_TEXT, _MAX_LINE, _MAX_DIFF_LINES, _MAX_TESTS = 12_000, 600, 400, 20


class Selection:
    """Chooses whole groups of samples, evenly spaced through some files, within limits on count and bytes."""

    def __init__(self, files: Iterable[Path], max_samples: int, max_bytes: int) -> None:
        present = [path for path in files if path.is_file()]
        num_lines, num_bytes = sum(map(count_lines, present)), sum(path.stat().st_size for path in present)
        self._share = min(max_samples / max(num_lines, 1), max_bytes / max(num_bytes, 1))
        self.num_seen = self._num_kept = 0

    def choose(self, rows: Iterable[_Row]) -> Iterator[_Row]:
        for _, own in groupby(rows, lambda row: (row.task_id, getattr(row, "step", None))):
            group = list(own)
            self.num_seen += len(group)
            if self._num_kept + len(group) <= self._share * self.num_seen:
                self._num_kept += len(group)
                yield from group


def statement_of(task: Task) -> Statement:
    cases: Sequence[str] = ()
    if isinstance(task.tests, AssertTests):
        cases = task.tests.cases
    elif isinstance(task.tests, StdioTests):
        cases = [f"{case.input.rstrip()}\n→ {case.output.rstrip()}" for case in task.tests.cases]
    return Statement(_cut(task.description, _MAX_TEXT), {str(n): _cut(case, _MAX_LINE) for n, case in enumerate(cases)})


def make_sample(row: StoredReply, source: str, stage: str, diff: Sequence[DiffLine]) -> Sample:
    """Cuts a reply to size, and lists its failed tests first. It has no step or rewards, which only training gives."""
    ran = sorted((test for test in row.tests if test.status != "not_run"), key=lambda test: test.status == "passed")
    lines = [DiffLine(line.sign, _cut(line.text, _MAX_LINE), line.reward, line.bonus) for line in diff]
    if len(lines) > _MAX_DIFF_LINES:
        lines[_MAX_DIFF_LINES:] = [DiffLine("@", f"… and {len(lines) - _MAX_DIFF_LINES:,} more lines")]
    outcome = (row.status, row.passed, row.total, _cut(row.message, _MAX_TEXT), ran[:_MAX_TESTS])
    texts = (_cut(row.completion, _MAX_TEXT), row.feedback and _cut(row.feedback, _MAX_TEXT))
    return Sample(row.task_id, source, stage, None, *outcome, {}, *texts, lines, row.ending, _turns(row) or None)


def _turns(row: StoredReply) -> list[AgentTurn]:
    starts, turns = [at for at, message in enumerate(row.transcript) if message.role == "assistant"], []
    for number, (start, end) in enumerate(pairwise([*starts, None])):
        reply, *results = (_cut(message.content, _MAX_TEXT // 4) for message in row.transcript[start:end])
        reward, bonus = row.turn_credits[number] if number < len(row.turn_credits) else (0, 0)
        turns.append(AgentTurn(reply, "\n\n".join(results), reward or None, bonus or None))
    return turns


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… and {len(text) - limit:,} more characters"
