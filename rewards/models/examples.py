"""Defines the reward models' training data, which is executed patches, and the text that each model reads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from pydantic import Field

from repairgym.common.schema import Record
from repairgym.rewards.attempt import Attempt
from repairgym.rewards.models.labels import Rule
from repairgym.tasks import Status, Task, fence, find_spans, undo_spans, write_diff, write_reply
from repairgym.tasks.patches.patch import Changes, Patch, PatchError, is_text

Reads = Literal["diff", "description", "task"]
"""What a reward model sees beside the change: nothing, the task's description, or that and the buggy code."""
Change = Literal["diff", "result"]
"""How a reward model sees a patch or a span: as a diff, or as the files that it alone leaves."""


class SpanExample(Record):
    """One span as training data for R_line, the reward model that scores spans."""

    text: str
    label: float
    effect: float | None = None
    """What the span adds to the share of tests passed, if that was measured."""


class PatchExample(Record):
    """One executed patch as training data for R_seq, the reward model that scores whole patches."""

    completion: str
    changes: dict[Change, str]
    status: Status
    share_passed: float
    changed_lines: int
    rule: Rule
    spans: tuple[SpanExample, ...]


class TaskExamples(Record):
    """All the executed patches for one task."""

    version: Literal[1] = 1
    task_id: str
    patches: tuple[PatchExample, ...]


class Target(Record):
    """The score that R_seq learns to give a patch: BoostAPR's r*. The form is the paper's, the numbers ours."""

    applies: float = 0.2
    """For a patch that applies."""
    passes: float = 0.8
    """Times the share of tests that pass."""
    line_cost: float = Field(default=0.001, ge=0)
    """Taken off for each changed line."""
    max_cost: float = Field(default=0.1, ge=0)
    """The most that is taken off."""

    def of(self, patch: PatchExample) -> float:
        cost = min(self.line_cost * patch.changed_lines, self.max_cost)
        for_applying = 0 if patch.status == "patch_error" else self.applies
        return for_applying + self.passes * patch.share_passed - cost


@dataclass(frozen=True)
class Ranking:
    """Changes to one task, and the score that each should get."""

    task_id: str
    preamble: str
    texts: tuple[str, ...]
    targets: tuple[float, ...]

    @classmethod
    def of(cls, task_id: str, preamble: str, scored: Sequence[tuple[str, float]]) -> "Ranking":
        """Groups (text, target) pairs. A text that occurs several times is kept once, with its mean target."""
        targets = defaultdict(list)
        for text, target in scored:
            targets[text].append(target)
        return cls(task_id, preamble, tuple(targets), tuple(map(fmean, targets.values())))


def preamble_of(task: Task, reads: Reads) -> str:
    parts = [] if reads == "diff" else [task.description.strip()]
    if reads == "task":
        parts += [f"{path}\n{fence(text, task.language)}" for path, text in task.shown.items()]
    return "\n\n".join([*parts, "Change:\n"])


def change_of(attempt: Attempt, change: Change) -> str:
    """The patch as a reward model reads it: without the reasoning, and in one form whatever the reply's format."""
    patch, files = attempt.reply.patch, attempt.task.shown
    try:
        after = {path: text for path, text in patch.apply(files).items() if is_text(path + (text or ""))}
    except PatchError:
        return "\n".join(map(str, find_spans(patch, files))) or "(no patch)"
    return (write_diff(files, after) or "(no change)") if change == "diff" else _result(files, after)


def span_texts(task: Task, patch: Patch, change: Change) -> list[str]:
    """What R_line reads of each span. Spans that cannot be applied one by one are diffs, whatever is asked."""
    files = task.shown
    spans = find_spans(patch, files)
    if change == "result":
        with suppress(PatchError):
            alone = (undo_spans(patch, files, spans, set(range(len(spans))) - {kept}) for kept in range(len(spans)))
            return [_result(files, each.apply(files)) for each in alone]
    return list(map(str, spans))


def _result(files: Mapping[str, str], after: Changes) -> str:
    return write_reply(files, after, "whole", name_files=list(after) != list(files) or len(after) > 1) or "(no change)"
