"""Turns stored replies into the page's samples, cut to a size that can be read, and into every task's outcome."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from repairgym.jobs.report.content import AgentTurn, DiffLine, Evaluation, Outcome, Rate, RunReport, Sample, Stage
from repairgym.jobs.report.diffs import ShownPatch, show_patch
from repairgym.jobs.report.selection import Allowance
from repairgym.jobs.report.statements import MAX_LINE, MAX_TEXT, cut, read_tasks, statements_of
from repairgym.jobs.report.stored import StoredReply
from repairgym.tasks import Task

_MAX_DIFF_LINES, _MAX_TESTS = 400, 20


@dataclass
class Replies:
    """The samples of one run with their tasks, by source, and the outcomes of each of its evaluations."""

    allowance: Allowance
    samples: list[Sample] = field(default_factory=list)
    tasks: dict[str, dict[str, Task]] = field(default_factory=dict)
    num_seen: int = 0
    _outcomes: dict[tuple[str, str], dict[str, Outcome]] = field(default_factory=dict)

    def add_evaluated(
        self,
        source: str,
        folder: Path,
        rows: Iterable[tuple[str, StoredReply]],
        show: Callable[[Task | None, StoredReply], ShownPatch] = show_patch,
    ) -> None:
        """Adds the replies to a folder's tasks, each with its stage. Only a greedy reply is its task's outcome."""
        self.tasks[source], digests = read_tasks(folder, self.allowance.task_ids, with_digests=True)
        for stage, row in rows:
            self.num_seen += 1
            if is_held := row.task_id in self.allowance.task_ids:
                self.samples.append(make_sample(row, source, stage, show(self.tasks[source].get(row.task_id), row)))
            if row.sample:
                continue
            if (source, stage) not in self._outcomes:
                # A round has replies only to the tasks that still fail, so the others keep their earlier outcome.
                earlier = next(reversed(self._outcomes.values()), {}) if row.round else {}
                self._outcomes[source, stage] = dict(earlier)
            place = len(self.samples) - 1 if is_held else None
            outcome = Outcome(row.task_id, row.status, digests.get(row.task_id), place)
            self._outcomes[source, stage][row.task_id] = outcome

    def report(self, title: str, settings: dict[str, str], rates: list[Rate], stages: list[Stage]) -> RunReport:
        evaluations = [Evaluation(source, stage, list(own.values())) for (source, stage), own in self._outcomes.items()]
        statements = statements_of(self.tasks, self.samples, self.allowance.max_code_chars)
        return RunReport(title, settings, rates, stages, evaluations, self.samples, self.num_seen, statements)


def make_sample(row: StoredReply, source: str, stage: str, patch: ShownPatch) -> Sample:
    """Cuts a reply to size, and lists its failed tests first."""
    ran = sorted((test for test in row.tests if test.status != "not_run"), key=lambda test: test.status == "passed")
    return Sample(
        task_id=row.task_id,
        source=source,
        stage=stage,
        step=row.step,
        number=row.sample,
        status=row.status,
        passed=row.passed,
        total=row.total,
        message=cut(row.message or patch.problem, MAX_TEXT),
        tests=ran[:_MAX_TESTS],
        rewards=row.rewards,
        reply=cut(row.completion, MAX_TEXT),
        feedback=row.feedback and cut(row.feedback, MAX_TEXT),
        diff=_cut_lines(patch.lines),
        unmatched=patch.unmatched,
        draft=[(path, cut(text, MAX_TEXT)) for path, text in row.draft.items()] if row.draft else None,
        ending=row.ending,
        turns=_turns(row) or None,
    )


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
