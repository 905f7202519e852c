"""R_seq spread over a reply's tokens, with saved reward models and a real tokenizer."""

import json
import math

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from repairgym.actors.scorer.worker import Scorer
from repairgym.common.errors import InputError
from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.rewards.attempt import Attempt
from repairgym.rewards.models.examples import change_of, preamble_of, span_texts
from repairgym.rewards.models.model_card import ModelCard
from repairgym.rewards.models.reward_model import load_reward_model
from repairgym.rewards.registry import ExecutionReward, FormatReward, LearnedReward
from repairgym.rewards.rules import FORMAT_PENALTIES
from repairgym.rewards.spans.placement import span_extents
from repairgym.rewards.spans.span_credit import advantage_bonuses, allocate
from repairgym.tasks import Verdict
from support import asserts_task, group_of, random_reward_model

CODE = "".join(f"old{number} = {number}\n" for number in range(8))
TASK = asserts_task(CODE)
formats = st.sampled_from(["diff", "edits", "whole"])
repairs = st.lists(st.sampled_from(["keep", "keep", "change", "drop", "add"]), min_size=8, max_size=8)


def repaired(actions):
    ways = {"keep": "{0}", "change": "new{1}é\n", "drop": "", "add": "{0}new{1}\n"}
    return "".join(
        ways[way].format(line, n) for n, (way, line) in enumerate(zip(actions, CODE.splitlines(True), strict=True))
    )


@pytest.fixture(scope="module")
def score(tiny_model, tmp_path_factory):
    chat, scorer = Chat(tiny_model), Scorer()
    models = {
        role: random_reward_model(tiny_model, tmp_path_factory.mktemp(role), f"{role}_reward")
        for role in ("sequence", "line")
    }

    def score(text, reply_format, effects=None, **settings):
        """Returns R_seq, the reply's form, and each token's start, end and reward."""
        ids, env = chat.reply_ids(text), RepairEnv(EnvConfig(reply_format=reply_format))
        ends, attempt = (
            chat.decode(ids).token_ends,
            Attempt(TASK, text, env.fresh(lenient=True).read(TASK, text), span_effects=effects),
        )
        group = group_of([attempt], [ids], [ends])
        [trajectory] = scorer.score(group, [LearnedReward(**models | settings), FormatReward()])[0].trajectories
        rewards = dense(trajectory.rewards)
        [whole] = load_reward_model(models["sequence"]).score(preamble_of(TASK, "task"), [change_of(attempt, "diff")])
        return whole, attempt.reply.form, list(zip((0, *ends), ends, rewards, strict=False))

    return score


def reply(actions, reply_format):
    return "It said old3 = 3.\n" + RepairEnv(EnvConfig(reply_format=reply_format)).write(
        TASK, {"main.py": repaired(actions)}
    )


@given(repairs, formats, st.booleans(), st.integers(0, 400), st.integers(0, 40))
def test_token_rewards_sum_to_r_seq_plus_the_format_penalty_however_the_reply_is_damaged(
    score, actions, reply_format, sign_aware, cut_at, cut_length
):
    text = reply(actions, reply_format)
    whole, form, tokens = score(text[:cut_at] + text[cut_at + cut_length :], reply_format, sign_aware=sign_aware)
    assert math.fsum(reward for *_, reward in tokens) == pytest.approx(whole + FORMAT_PENALTIES[form])


@given(repairs, formats)
def test_the_tokens_of_edited_lines_get_span_credit_and_no_others(score, actions, reply_format):
    assume(set(actions) != {"keep"})
    text, after = reply(actions, reply_format), repaired(actions).splitlines()
    edited = set(CODE.splitlines()) ^ set(after)
    is_edited = [line.lstrip("+-").rstrip("\n") in edited for line in text.splitlines(True) for _ in line]
    *tokens, (*_, at_end) = score(text, reply_format)[2]
    assert [reward != 0 for *_, reward in tokens] == [
        any(is_edited[start : max(end, start + 1)]) for start, end, _ in tokens
    ]
    assert at_end == 0 or (reply_format == "whole" and "drop" in actions)  # A whole file has no text for a removal.


DIFF = "--- a/main.py\n+++ b/main.py\n@@ -2,3 +2,3 @@\n-old1 = 1\n+x\n old2 = 2\n-old3 = 3\n+y\n"


@pytest.mark.parametrize(
    ("text", "penalty"),
    [
        (DIFF, 0),
        (DIFF.replace("-2,3 +2,3", "-2,7 +2,7"), -0.4),
        ("--- a/main.py\n+++ b/main.py\n", -1.0),
        ("Change the second line.", -1.5),
    ],
)
def test_each_format_class_pays_its_penalty_on_the_last_token_with_the_score_if_there_is_no_span(score, text, penalty):
    whole, _, tokens = score(text, "diff")
    assert tokens[-1][2] == pytest.approx(penalty + (whole if penalty <= -1 else 0))


def test_measured_effects_take_the_place_of_r_line(score):
    whole, _, tokens = score(DIFF, "diff", effects=(0.5, -0.5), line=None, measured=True)
    first = sum(reward for _, end, reward in tokens if end <= DIFF.index(" old2"))
    assert first == pytest.approx(whole / (1 + math.exp(-2)))


@pytest.mark.parametrize("measured", [True, False])
def test_the_execution_reward_is_shared_by_measured_effects_only_if_it_asks(measured):
    read = RepairEnv(EnvConfig(), lenient=True).read(TASK, DIFF)
    attempt = Attempt(TASK, DIFF, read, Verdict("passed", ()), span_effects=(0.5, -0.5))
    [score] = ExecutionReward(measured=measured).make()([attempt])
    expected = [1 / (1 + math.exp(-2)), 1 / (1 + math.exp(2))] if measured else 1
    assert ([credit.value for credit in score] if measured else score) == pytest.approx(expected)


@pytest.mark.parametrize("reply_format", ["diff", "edits", "whole"])
def test_a_spans_result_is_the_file_with_that_span_alone(reply_format):
    def only(*changed):
        return ["change" if number in changed else "keep" for number in range(8)]

    patch = RepairEnv(EnvConfig(), lenient=True).read(TASK, reply(only(1, 2, 6), reply_format)).patch
    assert span_texts(TASK, patch, "result") == [f"```\n{repaired(only(*own))}```" for own in [(1, 2), (6,)]]
    misfit = RepairEnv(EnvConfig(), lenient=True).read(TASK, DIFF.replace("old2", "gone")).patch
    assert span_texts(TASK, misfit, "result") == span_texts(TASK, misfit, "diff") != []


def test_a_hunk_that_is_written_twice_has_two_places():
    text = "<<<<<<< SEARCH\nold1 = 1\n=======\nx\n>>>>>>> REPLACE\n" * 2
    [first, second] = span_extents(Attempt(TASK, text, RepairEnv(EnvConfig(), lenient=True).read(TASK, text)))
    assert (
        [text[start:end] for start, end in first] == [text[start:end] for start, end in second] == ["old1 = 1\n", "x\n"]
    )
    assert first[-1] < second[0]


@given(st.floats(-5, 5), st.lists(st.floats(-900, 900), min_size=1, max_size=6), st.booleans())
def test_allocation_keeps_the_total_and_only_the_sign_aware_form_always_favours_the_better_span(total, merits, aware):
    parts = allocate(total, merits, 0.5, sign_aware=aware)
    assert math.fsum(parts) == pytest.approx(total)
    by_merit = [part for _, part in sorted(zip(merits, parts, strict=True))]
    assert by_merit == sorted(parts, reverse=total < 0 and not aware)


@given(st.floats(-5, 5), st.lists(st.floats(-900, 900), min_size=1, max_size=6))
def test_tilting_favours_the_better_span_and_keeps_the_mean_and_the_sign_of_the_advantage(advantage, merits):
    bonuses = advantage_bonuses(advantage, merits, 0.5)
    assert math.fsum(bonuses) == pytest.approx(0, abs=1e-9)
    assert [bonus for _, bonus in sorted(zip(merits, bonuses, strict=True))] == sorted(bonuses)
    assert all((advantage + bonus) * advantage >= 0 for bonus in bonuses)
    assert advantage_bonuses(advantage, [1.0] * len(merits), 0.5) == pytest.approx([0] * len(merits), abs=1e-9)


def test_credit_as_advantage_pays_the_last_token_and_tilts_only_edited_lines(tiny_model, tmp_path):
    chat, env = Chat(tiny_model), RepairEnv(EnvConfig(reply_format="diff"))
    texts = [DIFF, DIFF.replace("+y", "+z = 3")]
    attempts = tuple(
        Attempt(TASK, text, env.fresh(lenient=True).read(TASK, text), span_effects=(0.5, -0.5)) for text in texts
    )
    action_ids = list(map(chat.reply_ids, texts))
    group = group_of(attempts, action_ids, token_ends := [chat.decode(ids).token_ends for ids in action_ids])
    sequence = random_reward_model(tiny_model, tmp_path, "sequence_reward")
    plain = Scorer().score(group, [LearnedReward(sequence=sequence)]).experience.trajectories
    reward = LearnedReward(sequence=sequence, measured=True, credit="advantage", weight=2)
    tilted = Scorer().score(group, [reward]).experience.trajectories
    assert [each.bonuses.values for each in plain] == [(0,), (0,)]
    assert [dense(each.rewards) for each in tilted] == [[2 * own for own in dense(each.rewards)] for each in plain]
    size = abs(plain[0].rewards.sum() - plain[1].rewards.sum()) * math.tanh(1)
    assert size > 1e-3
    for text, ends, bonuses in zip(texts, token_ends, (dense(each.bonuses) for each in tilted), strict=True):
        first, between, second = (text.index(mark) for mark in ("-old1", " old2", "-old3"))
        expected = [size * ((first < end <= between) - (second < end)) for end in ends[:-1]]
        assert bonuses == pytest.approx([*expected, 0], abs=1e-6)


def test_scores_in_a_batch_equal_scores_alone(tiny_model, tmp_path):
    model, texts = (
        load_reward_model(random_reward_model(tiny_model, tmp_path, "line_reward")),
        ["a", CODE, "b + c", "a"],
    )
    for preamble in ("Change:", 4 * CODE):  # The long one is computed once for the batch.
        assert model.score(preamble, texts) == pytest.approx([model.score(preamble, [t])[0] for t in texts], abs=1e-4)
    assert model.score("Change:", []) == []
    with pytest.raises(InputError, match="holds a line_reward model, where a sequence_reward"):
        ModelCard.read(tmp_path, "sequence_reward")


def dense(runs):
    return [value for value, length in zip(runs.values, runs.lengths, strict=True) for _ in range(length)]


def test_a_calibration_that_is_saved_after_the_model_was_loaded_still_applies(tiny_model, tmp_path):
    config = LearnedReward(sequence=random_reward_model(tiny_model, tmp_path, "sequence_reward"))
    attempts = [Attempt(TASK, "", RepairEnv(EnvConfig()).read(TASK, reply(["change"] * 8, "edits")))]
    [raw] = config.make()(attempts)
    card = ModelCard.read(tmp_path).model_dump() | {"calibration": {"slope": 2, "offset": -1}}
    (tmp_path / "reward_model.json").write_text(json.dumps(card))
    assert config.make()(attempts) == pytest.approx([1 / (1 + math.exp(1 - 2 * raw))])
