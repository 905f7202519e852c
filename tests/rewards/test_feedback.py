"""What is measured about feedback: how much it gives away, and how well a scorer judges it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.jobs.evaluation.scorers import rating_of
from repairgym.rewards.attempt import Attempt
from repairgym.rewards.models.quality import reward_accuracy
from repairgym.rewards.rules import leak_of, leaked_share
from repairgym.tasks.replies.fences import fence
from repairgym.tasks.replies.reply import read_reply
from repairgym.tasks.verdict import Verdict
from support import asserts_task

BUG, FIX = "def f(a, b):\n    return a - b * 2\n", "def f(a, b):\n    return a + b * 2\n"


@pytest.mark.parametrize(
    ("feedback", "share"),
    [("Add, do not subtract.", 0), (f"This is wrong: {BUG}", 0), ("Write `a+b` there.", 1 / 3), (fence(FIX), 1)],
)
def test_only_the_fixs_new_code_counts_as_given_away(feedback, share):
    assert leaked_share(feedback, [BUG], [FIX]) == pytest.approx(share)


@pytest.mark.parametrize(("status", "share"), [("passed", 1), ("failed", 0)])
def test_pasting_another_fix_than_the_reference_counts_if_it_passes(status, share):
    task, text = (
        asserts_task(BUG).model_copy(update={"reference": {"main.py": FIX}}),
        fence("f = lambda x, y: y + y + x"),
    )
    edit = Attempt(task, text, read_reply(text, task.files), Verdict(status, ()))
    assert leak_of(Attempt(task, text, edit.reply, edits=(edit,))) == share


def test_reward_accuracy_matches_a_worked_example():
    correct, wrong = [1, 1, 1, 0.5], [1, 0.25, 0, 0]
    expected = {"pass_under_correct": 0.75, "pass_under_wrong": 0.25, "precision": 0.75, "recall": 0.75, "f1": 0.75}
    expected |= {"pearson": np.corrcoef(correct + wrong, [1] * 4 + [0] * 4)[0, 1], "mse": (0.25 + 1 + 0.0625) / 8}
    assert reward_accuracy(correct, wrong, 1) == pytest.approx(expected)
    assert reward_accuracy([1, 0, 0], [1, 1, 1], 1)["f1"] == pytest.approx(2 / (4 + 3))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_a_scorer_that_ignores_the_feedback_earns_nothing(scores):
    accuracy = reward_accuracy(scores, scores, 0.75)
    assert accuracy["precision"] in (None, 0.5)
    assert (accuracy["pearson"] or 0) == pytest.approx(0, abs=1e-6)
    assert accuracy["mse"] >= 0.25 - 1e-9


def test_a_judges_rating_is_found_in_its_prose():
    replies = {"4": 4, "Rating: **2**/5.": 2, "From 1 to 5, I give it 3.": 3, "```\nx = 1": None, "It is 42.": None}
    assert {reply: rating_of(reply) for reply in replies} == replies
