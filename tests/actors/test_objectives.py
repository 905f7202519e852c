"""What span credit does to each token's advantage."""

import pytest
import torch

from repairgym.actors.learner.config import GrpoConfig, PpoConfig
from repairgym.actors.learner.objectives.objective import Step
from repairgym.actors.learner.objectives.policy_gradient import Grpo, Ppo
from repairgym.actors.learner.packing import Row, concat_rows
from support import Replies, sample_of

PPO = PpoConfig(steps=1, gae_lambda=1, center="group")
ON_THE_LAST_TOKEN = ((0, 0, 0, 1.0), (0, 0, 0, 0.0))


def advantages(config, rewards, bonuses=()):
    """Of two replies of four tokens, before the critic has learnt anything."""
    group = Replies((1,), (sample_of((5, 6, 7, 0), (0.0,) * 4),) * 2, rewards, bonuses).experience
    rows = [Row(group.prompt_ids, trajectory) for trajectory in group.trajectories]
    outputs = [(rows, {"logprobs": torch.zeros(8), "values": torch.zeros(8)})]
    step = Step([rows], [rows], {}, 8, 0, False, lambda _: outputs, dict, list)
    targets = (Ppo if config.kind == "ppo" else Grpo)(config).prepare(step)
    return concat_rows(rows, targets.of_row)["advantages"].view(2, 4)


def test_reward_paid_on_a_span_is_lost_to_the_tokens_after_it():
    good, bad = advantages(PPO, ((0, 1.0, 0, 0), (0, 0.0, 0, 0)))
    assert (good[:2] > bad[:2]).all()
    assert torch.equal(good[2:], bad[2:])
    assert (good[2:] < 0).all()


@pytest.mark.parametrize("config", [PPO, GrpoConfig(steps=1)], ids=lambda config: config.kind)
def test_a_bonus_moves_only_its_own_tokens(config):
    good, bad = advantages(config, ON_THE_LAST_TOKEN, ((0, 0, 0, 0), (0, 0.25, -0.25, 0)))
    assert good.tolist() == pytest.approx([good[0].item()] * 4)
    assert (bad / good).tolist() == pytest.approx([-1, -0.5, -1.5, -1], abs=1e-3)


def test_a_bonus_in_a_tied_group_stays_bounded():
    tied = advantages(GrpoConfig(steps=1), ((0, 0, 0, 1.0),) * 2, ((0, 3.0, -3.0, 0),) * 2)
    assert tied.abs().max().item() == pytest.approx(2**0.5, abs=1e-3)
