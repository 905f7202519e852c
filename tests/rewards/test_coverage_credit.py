"""Credit by coverage, from runs in the real sandbox."""

from contextlib import closing
from dataclasses import replace

import pytest
from pydantic import ValidationError

from repairgym.actors.executor.worker import Executor
from repairgym.rewards import Attempt, ExecutionReward
from repairgym.sandbox import SandboxConfig
from repairgym.tasks import read_reply
from support import asserts_task, group_of

NAMES = "fgh"
TASK = asserts_task(
    "".join(f"def {name}():\n    return '{name}?'\n\n" for name in NAMES),
    *(f"assert {name}() == '{name}'" for name in NAMES),
)


def edits(**results):
    blocks = (f"    return '{name}?'\n=======\n    return '{result}'" for name, result in results.items())
    return "".join(f"<<<<<<< SEARCH\n{block}\n>>>>>>> REPLACE\n" for block in blocks)


@pytest.fixture(scope="module")
def run():
    def run(*texts, task=TASK):
        attempts = [Attempt(task, text, read_reply(text, task.files)) for text in texts]
        group = group_of(attempts, [(0,)] * len(texts), [(len(text),) for text in texts])
        return executor.execute(group, coverage=True).attempts

    with closing(Executor(SandboxConfig(slots=1))) as executor:
        yield run


def bonuses(attempts, **settings):
    """For each attempt, the bonus of its edit to each function."""
    scores = ExecutionReward(by_coverage=True, **settings).make()(attempts)
    return [
        {attempt.text[each.start :].split("'")[1][0]: each.value for each in score if each.is_bonus}
        if isinstance(score, list)
        else {}
        for attempt, score in zip(attempts, scores, strict=True)
    ]


def test_replies_with_one_score_are_told_apart_by_which_function_each_mended(run):
    attempts = run(edits(f="f", g="wrong"), edits(f="wrong", g="g"))
    assert attempts[0].span_tests == ({"0"}, {"1"})
    first, second = bonuses(attempts)
    assert (first, second) == (pytest.approx({"f": 1 / 6, "g": -1 / 6}), pytest.approx({"f": -1 / 6, "g": 1 / 6}))
    assert bonuses(attempts, partial_credit=0.5)[0] == pytest.approx({"f": 1 / 12, "g": -1 / 12})


def test_every_edit_answers_for_a_bug_that_was_left_and_a_patch_that_did_not_apply_changes_no_bonus(run):
    whole, partial, unfit = run(edits(f="f", g="g", h="h"), edits(f="f", g="g"), edits(f="f", x="x"))
    assert (unfit.verdict.status, unfit.span_tests) == ("patch_error", None)
    expected = [pytest.approx({"f": -1 / 6, "g": -1 / 6, "h": 0}), {}]
    assert bonuses([whole, partial]) == expected
    assert bonuses([whole, partial, unfit]) == [*expected, {}]
    [[score, *_], other] = ExecutionReward(by_coverage=True).make()([whole, partial])
    assert (score.value, other) == (1, pytest.approx(2 / 3))


def test_a_span_that_no_test_ran_keeps_its_advantage(run):
    better, worse = run(edits(f="f", g="g"), edits(f="f", g="wrong"))
    assert bonuses([better, worse])[0]["f"] == pytest.approx(-1 / 6)
    assert bonuses([replace(better, span_tests=(frozenset(), frozenset("01"))), worse])[0] == {}


def test_without_coverage_the_score_stays_on_the_last_token(run):
    attempts = [replace(each, span_tests=None) for each in run(edits(f="f", g="wrong"), edits(f="wrong", g="g"))]
    assert ExecutionReward(by_coverage=True).make()(attempts) == pytest.approx([1 / 3, 1 / 3])


@pytest.mark.parametrize(("setting", "cause"), [({"partial_credit": 0}, "above 0"), ({"measured": True}, "not both")])
def test_settings_that_leave_nothing_to_share_are_refused(setting, cause):
    with pytest.raises(ValidationError, match=cause):
        ExecutionReward(by_coverage=True, **setting)


def test_in_a_whole_file_a_line_that_was_copied_is_judged_by_the_same_tests_as_one_that_was_edited(run):
    def whole(**results):
        code = "".join(f"def {name}():\n    return '{results.get(name, name + '?')}'\n\n" for name in NAMES)
        return f"```\n{code}```"

    attempts = run(whole(f="f", g="g"), whole(), whole(h="h"), whole(f="f", h="h"))
    scores = ExecutionReward(by_coverage=True).make()(attempts)
    mean, advantages = sum(score.value for score, *_ in scores) / len(scores), []
    for attempt, (score, *credits) in zip(attempts, scores, strict=True):
        own = [each for each in credits if "return" in attempt.text[each.start : each.end]]
        advantages.append([len(NAMES) * (score.value - mean + each.value) for each in own])
    passes = [[1, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 1]]
    assert advantages == [pytest.approx([f - 1 / 2, g - 1 / 4, h - 1 / 2]) for f, g, h in passes]


def test_a_function_of_one_line_is_run_only_by_the_tests_that_call_it(run):
    code = "def f(): return 0\n\nclass C:\n    def g(self): return 0\n\nLIMIT = 0\n"
    task = asserts_task(code, "assert f() == 1", "assert C().g() == 1")
    [attempt] = run(f"```\n{code.replace('0', '1')}```", task=task)
    assert attempt.span_tests == ({"0"}, {"1"}, {"0", "1"})
