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

    def describe(self, changes: Sequence[tuple[str, Change]]) -> dict[str, list[Feedback]]:
        """Gathers feedback under each change's key. A prompt that is too long, or an empty reply, gives none."""
        replies = self.policy.ask([(self._prompt(change), 0) for _, change in changes])
        written: dict[str, list[Feedback]] = {}
        for (key, change), reply in zip(changes, replies, strict=True):
            text = answer_of(reply or "").strip()
            if not text:
                self.counts["prompts too long" if reply is None else "empty replies"] += 1
                continue
            self.counts["correct" if change.is_correct else "wrong"] += 1
            repair, source = None if change.is_correct else dict(change.after), f"model:{self.policy.model}"
            feedback = Feedback(text=text, correct=change.is_correct, repair=repair, source=source)
            written.setdefault(key, []).append(feedback)
        return written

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
    written = annotator.describe(wanted)
    return [task.model_copy(update={"feedback": (*task.feedback, *written.get(task.id, ()))}) for task in tasks]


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
