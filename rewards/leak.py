"""How much of a fix a feedback gives away as code."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from repairgym.rewards.attempt import Attempt
from repairgym.tasks.diffs import reference_of
from repairgym.tasks.patch import PatchError
from repairgym.tasks.thinking import answer_of

_RUN = 3


def leak_of(attempt: Attempt) -> float:
    """The fix is the reference or an edit that passed, whichever the feedback gives more of."""
    task, shares = attempt.task, [0.0]
    passing = [edit.reply.patch for edit in attempt.edits if edit.verdict.status == "passed"]
    for patch in filter(None, [reference_of(task), *passing]):
        with suppress(PatchError):
            shares.append(
                leaked_share(
                    answer_of(attempt.text), task.shown.values(), filter(None, patch.apply(task.shown).values())
                )
            )
    return max(shares)


def leaked_share(feedback: str, before: Iterable[str], after: Iterable[str]) -> float:
    """Of the runs of three tokens that the fix brings into the code, the share that the feedback spells out."""
    new = set(_runs(after)) - set(_runs(before))
    return len(new.intersection(_runs([feedback]))) / len(new) if new else 0.0


def _runs(texts: Iterable[str]) -> Iterator[tuple[str, ...]]:
    for line in (line for text in texts for line in text.splitlines()):
        tokens = re.findall(r"\w+|[^\w\s`]", line)
        yield from (tuple(tokens[at : at + _RUN]) for at in range(len(tokens) - _RUN + 1))
