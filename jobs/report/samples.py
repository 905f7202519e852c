"""Turns a stored reply into a sample on the page, cut to a size that can be read."""

from collections.abc import Sequence
from itertools import pairwise

from repairgym.jobs.report.content import AgentTurn, DiffLine, Sample
from repairgym.jobs.report.diffs import ShownPatch
from repairgym.jobs.report.stored import StoredReply

MAX_TEXT, MAX_LINE = 12_000, 600
_MAX_DIFF_LINES, _MAX_TESTS = 400, 20


def make_sample(row: StoredReply, source: str, stage: str, patch: ShownPatch) -> Sample:
    """Cuts a reply to size, and lists its failed tests first. It has no step or rewards, which only training gives."""
    ran = sorted((test for test in row.tests if test.status != "not_run"), key=lambda test: test.status == "passed")
    return Sample(
        task_id=row.task_id,
        source=source,
        stage=stage,
        step=None,
        number=row.sample,
        status=row.status,
        passed=row.passed,
        total=row.total,
        message=cut(row.message or patch.problem, MAX_TEXT),
        tests=ran[:_MAX_TESTS],
        rewards={},
        reply=cut(row.completion, MAX_TEXT),
        feedback=row.feedback and cut(row.feedback, MAX_TEXT),
        diff=_cut_lines(patch.lines),
        unmatched=patch.unmatched,
        draft=[(path, cut(text, MAX_TEXT)) for path, text in row.draft.items()] if row.draft else None,
        ending=row.ending,
        turns=_turns(row) or None,
    )


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}… and {len(text) - limit:,} more characters"


def _cut_lines(diff: Sequence[DiffLine]) -> list[DiffLine]:
    lines = [DiffLine(line.sign, cut(line.text, MAX_LINE), line.reward, line.bonus) for line in diff]
    if len(lines) > _MAX_DIFF_LINES:
        lines[_MAX_DIFF_LINES:] = [DiffLine("@", f"… and {len(lines) - _MAX_DIFF_LINES:,} more lines")]
    return lines


def _turns(row: StoredReply) -> list[AgentTurn]:
    starts, turns = [at for at, message in enumerate(row.transcript) if message.role == "assistant"], []
    for number, (start, end) in enumerate(pairwise([*starts, None])):
        reply, *results = (cut(message.content, MAX_TEXT // 4) for message in row.transcript[start:end])
        reward, bonus = row.turn_credits[number] if number < len(row.turn_credits) else (0, 0)
        turns.append(AgentTurn(reply, "\n\n".join(results), reward or None, bonus or None))
    return turns
