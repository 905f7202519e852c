"""Has a model write feedback. The correct kind describes a repair, and the wrong kind a change that still fails."""

import difflib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from repairgym.common import InputError
from repairgym.jobs.evaluation.cached_policy import CachedPolicy
from repairgym.tasks import Feedback, Grader, Task, answer_of, fence, reference_of, write_diff
from repairgym.tasks.making.inject import failing_mutants, repaired_files

# One request serves for both kinds, so that their tone does not tell them apart.
_REQUEST = (
    "The program fails its tests, and the diff shows how it should change. In two or three sentences, tell its author "
    "what is wrong and how to mend it. They cannot see the diff, so do not mention it, and write no code."
)
_BRIEF_REQUEST = "In one short sentence, tell the author to make this change."


@dataclass(frozen=True)
class Change:
    """A change to a buggy program, which feedback is to describe."""

    description: str
    language: str
    before: Mapping[str, str]
    after: Mapping[str, str]
    is_correct: bool


@dataclass
class Annotator:
    """A model that describes changes. A `brief` one is shown the changed lines, since small models misread diffs."""

    policy: CachedPolicy
    brief: bool = False
    counts: Counter[str] = field(default_factory=Counter)

    def describe(self, changes: Sequence[Change]) -> list[Feedback | None]:
        """The feedback for each change, or None where the prompt is too long or the reply is empty."""
        replies = self.policy.ask([(self._prompt(change), 0) for change in changes])
        return [self._feedback(change, reply) for change, reply in zip(changes, replies, strict=True)]

    def summary(self) -> str:
        tally = ", ".join(f"{count} {name}" for name, count in self.counts.items())
        return f"Feedback by {self.policy.model}: {tally or 'none needed'}"

    def _prompt(self, change: Change) -> str:
        if self.brief:
            request = [*_changed_lines(change), _BRIEF_REQUEST]
        else:
            request = [fence(write_diff(change.before, change.after, context=1), "diff"), _REQUEST]
        code = [fence(text, change.language) for text in change.before.values()]
        return "\n\n".join(filter(None, [change.description, *code, *request]))

    def _feedback(self, change: Change, reply: str | None) -> Feedback | None:
        if not (text := answer_of(reply or "").strip()):
            self.counts["prompts too long" if reply is None else "empty replies"] += 1
            return None
        self.counts["correct" if change.is_correct else "wrong"] += 1
        repair = None if change.is_correct else dict(change.after)
        return Feedback(text=text, correct=change.is_correct, repair=repair, source=f"model:{self.policy.model}")


def with_feedback(tasks: Sequence[Task], annotator: Annotator, grader: Grader) -> list[Task]:
    """Gives each task the kinds of feedback that it lacks.

    The correct kind describes the task's reference, and the wrong kind a mutation after which a test still fails.
    """
    repairs = [_correct_change(task) for task in tasks]
    mutants, _ = failing_mutants(tasks, grader, 1)
    wanted = [
        (task.id, Change(task.description, task.language, task.files, after, is_correct))
        for task, repair, own in zip(tasks, repairs, mutants, strict=True)
        for is_correct, after in [(True, repair), *((False, mutant.files) for mutant in own)]
        if not any(each.correct == is_correct for each in task.feedback)
    ]
    written = {task.id: list(task.feedback) for task in tasks}
    for (task_id, _), feedback in zip(wanted, annotator.describe([change for _, change in wanted]), strict=True):
        written[task_id] += [feedback] if feedback else []
    return [task.model_copy(update={"feedback": tuple(written[task.id])}) for task in tasks]


def _correct_change(task: Task) -> dict[str, str]:
    if task.repository is not None:
        raise InputError(f"task {task.id} is in a repository; feedback can be written only for a task's own files")
    if reference_of(task) is None:
        raise InputError(f"task {task.id} has no reference repair, which is what correct feedback describes")
    if (files := repaired_files(task)) == task.files:
        raise InputError(f"task {task.id} is the same as its reference; `repairgym tasks inject` puts bugs in programs")
    return files


def _changed_lines(change: Change) -> Iterator[str]:
    for path in {**change.before, **change.after}:
        old, new = (files.get(path, "").splitlines() for files in (change.before, change.after))
        for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
            if tag != "equal":
                yield "\n".join(["Before:", *old[start:end], "After:", *new[new_start:new_end]])
