"""Compares scorers of feedback: editors, by CoffeeEval, and judges, by their rating."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from repairgym.common import InputError
from repairgym.envs import Editing, Editor, EditRequest, feedback_of, sample_seeds, statement_of
from repairgym.jobs.evaluation.cached_policy import CachedPolicy
from repairgym.jobs.evaluation.grade import grade_all
from repairgym.rewards.models.quality import reward_accuracy
from repairgym.tasks import Grader, Submission, Task

_RATE = "Would following this feedback make the code correct? Reply with one digit, from 1 (no) to 5 (yes)."
JUDGE_TOKENS = 32
_APPROVAL = 0.75
"""The scaled rating from which feedback counts as correct: 4 out of 5."""


def paired_feedback(tasks: Sequence[Task], seed: int) -> list[EditRequest]:
    """Returns the correct feedback and then the wrong feedback of each task that has both."""
    requests = []
    for task in tasks:
        correct, wrong = feedback_of(task, correct=True), feedback_of(task, correct=False)
        if correct and wrong:
            [own_seed] = sample_seeds(str(seed), 0, 0, task, 1)
            requests += [EditRequest(task, correct.text, own_seed), EditRequest(task, wrong.text, own_seed)]
    if not requests:
        raise InputError("no task has both correct and wrong feedback; `repairgym tasks add-feedback` writes it")
    return requests


def rate_editor(model: CachedPolicy, requests: list[EditRequest], editing: Editing, grader: Grader) -> dict[str, Any]:
    """Measures an editor as a scorer. It calls feedback correct when its edits pass every test."""
    edits = [edit for own in Editor(model, model.env).edit(requests, editing) for edit in own]
    verdicts = grade_all([Submission(edit.task, edit.reply.patch) for edit in edits], grader, "running the edits")
    shares = [verdict.share_passed for verdict in verdicts]
    scores = [fmean(shares[at : at + editing.edits]) for at in range(0, len(shares), editing.edits)]
    unusable = fmean(verdict.status == "patch_error" for verdict in verdicts)
    return {**reward_accuracy(scores[::2], scores[1::2], 1), "unusable": unusable}


def rate_judge(model: CachedPolicy, requests: Sequence[EditRequest]) -> dict[str, Any]:
    """Measures a judge, whose ratings are scaled to [0, 1]. A reply without one counts as the middle."""
    prompts = ["\n\n".join([*statement_of(each.task), f"Feedback: {each.feedback}", _RATE]) for each in requests]
    replies = model.ask([(prompt, 0) for prompt in prompts])
    ratings = [rating_of(reply or "") for reply in replies]
    scores = [((rating or 3) - 1) / 4 for rating in ratings]
    return {**reward_accuracy(scores[::2], scores[1::2], _APPROVAL), "unusable": ratings.count(None) / len(ratings)}


def rating_of(reply: str) -> int | None:
    """The first lone digit from 1 to 5, outside code and outside a restatement of the scale."""
    prose = re.sub(r"(?s)```.*?(```|$)|\b1\s*(\(no\))?\s*(to|-)\s*5\b|(/|out of)\s*5", "", reply)
    match = re.search(r"(?<![\w.])[1-5](?!\w|\.\d)", prose)
    return int(match[0]) if match else None
