import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.envs.prompts.chat import Chat
from repairgym.rewards.attempt import Credit
from repairgym.rewards.credit import token_credit


def token_rewards(score, token_ends):
    return token_credit(score, token_ends)[0]


@pytest.fixture(scope="module")
def chat(tiny_model):
    return Chat(tiny_model)


texts = st.text("ab \né✓😀", max_size=8)


@given(texts, texts.filter(bool), texts)
def test_span_credit_lands_on_the_tokens_that_wrote_it_even_inside_a_character(chat, before, span, after):
    parts = [chat.encode(part) for part in (before, span, after)]
    decoded = chat.decode([*parts[0], *parts[1], *parts[2], 0])
    assert decoded.text == before + span + after
    rewards = token_rewards([Credit(len(before), len(before + span), 2.0)], decoded.token_ends)
    share = 2 / len(parts[1])
    assert rewards.tolist() == pytest.approx([0] * len(parts[0]) + [share] * len(parts[1]) + [0] * (len(parts[2]) + 1))


@given(st.lists(st.builds(Credit, st.integers(-2, 12), st.integers(-2, 12), st.floats(-5, 5))))
def test_token_rewards_sum_to_the_score(credits):
    assert token_rewards(credits, [2, 2, 3, 7, 7]).sum() == pytest.approx(sum(c.value for c in credits), abs=1e-9)


def test_zero_is_a_reward_and_a_missing_or_infinite_one_is_an_error():
    assert token_rewards(0.0, [1, 1]).tolist() == [0, 0]
    assert token_rewards(100.001, [1, 1]).tolist() == [0, 100.001]
    for bad in (None, float("nan"), "1", [1.0]):
        with pytest.raises(ValueError, match="expected a"):
            token_rewards(bad, [1])
