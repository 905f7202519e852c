"""The presets' losses and gradients against those of TRL's own code."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from repairgym.actors.learner.objectives.objective import Step, UpdateSize
from repairgym.actors.learner.objectives.policy_gradient import Grpo
from repairgym.actors.learner.packing import Row, concat_rows
from repairgym.jobs.recipes.stages import GrpoStage
from support import Replies, sample_of

pytestmark = pytest.mark.slow  # TRL takes long to import.
LENGTHS, REWARDS, MAX_LENGTH = [3, 7, 1, 5], [1.0, 0.0, 0.25, 0.0], 8
USUAL = {"loss_type": "dapo", "epsilon_low": 0.2, "epsilon_high": 0.2, "importance_sampling_level": "token", "beta": 0}
USUAL |= {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_min": None}
GSPO = {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4}
MASKED = {"vllm_importance_sampling_mode": "token_mask", "vllm_importance_sampling_clip_min": 0.5}


def logprobs(spread, sampler_spread):
    """Those of the policy, the old policy, the sampler and the reference."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(4, sum(LENGTHS), generator=generator) * torch.tensor([[spread], [0.3], [sampler_spread], [0.3]])
    old = noise[1] - 3
    return (old + noise[0]).requires_grad_(), old, old + noise[2], old + noise[3]


def our_loss(settings, new, old, sampled, reference):
    """Returns the loss, summed over two micro-batches, and each reply's advantage."""
    samples = tuple(sample_of((5,) * len(own), tuple(own.tolist())) for own in sampled.split(LENGTHS))
    group = Replies((1,), samples, tuple((reward,) for reward in REWARDS)).experience
    rows = [Row(group.prompt_ids, trajectory) for trajectory in group.trajectories]
    objective = Grpo(GrpoStage(steps=1, **settings).objective)
    stored = [(rows, {"logprobs": old, "reference_logprobs": reference})]
    targets = objective.prepare(Step([rows], [rows], {}, sum(LENGTHS), 0, False, lambda _: stored, dict, list))
    size, loss = UpdateSize(len(rows), sum(LENGTHS)), 0
    for part, own in zip((rows[:1], rows[1:]), new.split([LENGTHS[0], sum(LENGTHS[1:])]), strict=True):
        terms = objective.losses({"logprobs": own}, concat_rows(part, targets.of_row), size)
        loss = loss + terms["policy_loss"] + terms["kl_loss"]
    return loss, torch.tensor([targets.of_row(row)["advantages"][0] for row in rows], dtype=torch.float32)


def trl_loss(compute, settings, advantages, *columns):
    """Calls a trainer's loss with these log-probabilities in place of a model's."""
    new, old, sampled, reference, mask = (
        pad_sequence(each.split(LENGTHS), batch_first=True) for each in (*columns, torch.ones(sum(LENGTHS)))
    )
    trainer = SimpleNamespace(
        **USUAL | settings,
        **dict.fromkeys(["aux_loss_enabled", "_entropy_bonus_enabled", "off_policy_mask_threshold"]),
        **dict.fromkeys(["use_vllm", "vllm_importance_sampling_correction", "top_entropy_quantile"], 1),
        vllm_importance_sampling_clip_max=2,
        max_completion_length=MAX_LENGTH,
        current_gradient_accumulation_steps=1,
        args=SimpleNamespace(delta=None, use_bias_correction_kl=False, steps_per_generation=1),
        model=SimpleNamespace(training=True),
        accelerator=ACCELERATOR,
        _metrics={"train": defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *_, **__: (new, torch.zeros_like(new), None),
    )
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask.long())
    inputs |= {"advantages": advantages, "old_per_token_logps": old, "ref_per_token_logps": reference}
    inputs |= {"old_logps": (old * mask).sum(1), "sampling_per_token_logps": sampled, "num_items_in_batch": mask.sum()}
    return compute(trainer, None, inputs)


ACCELERATOR = SimpleNamespace(num_processes=1, device="cpu", gather=lambda each: each, reduce=lambda each, **_: each)


@pytest.mark.parametrize(
    ("ours", "theirs", "spreads", "scale"),
    [
        ({"kl_coefficient": 0.1}, {"beta": 0.1}, (0.4, 0.7), 1),
        ({"loss_average": "sequence", "kl_coefficient": 0.1}, {"loss_type": "grpo", "beta": 0.1}, (0.4, 0.7), 1),
        ({"correction": "mask", "kl_coefficient": 0}, MASKED, (0.4, 0.7), 1),
        ({"preset": "dapo"}, {"epsilon_high": 0.28}, (0.4, 0.7), 1),
        ({"preset": "dr_grpo"}, {"loss_type": "dr_grpo"}, (0.4, 0.7), MAX_LENGTH),
        ({"preset": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5}, (2, 0.7), 1),
        ({"preset": "gspo"}, GSPO, (1e-3, 0), 1),
        (
            {"preset": "gspo", "clip": 0.3, "clip_high": 0.4},
            GSPO | {"epsilon_low": 0.3, "epsilon_high": 0.4},
            (1, 0),
            1,
        ),
    ],
    ids=str,
)
def test_the_loss_and_its_gradient_are_those_of_trl(ours, theirs, spreads, scale):
    from trl import GRPOTrainer

    columns = logprobs(*spreads)
    loss, advantages = our_loss(ours, *columns)
    expected = scale * trl_loss(GRPOTrainer._compute_loss, theirs, advantages, *columns)
    gradients = [torch.autograd.grad(each, columns[0])[0] for each in (loss, expected)]
    assert gradients[1].any()
    torch.testing.assert_close((loss, gradients[0]), (expected, gradients[1]), atol=1e-5, rtol=1e-4)


def test_on_policy_rloo_has_the_gradient_of_trl():
    from trl import RLOOTrainer

    columns, rewards = logprobs(0, 0), np.array(REWARDS)
    loss, advantages = our_loss({"preset": "rloo", "kl_coefficient": 0}, *columns)
    assert advantages.tolist() == pytest.approx([own - np.delete(rewards, at).mean() for at, own in enumerate(rewards)])
    expected = trl_loss(RLOOTrainer._compute_loss, {}, advantages, *columns)
    torch.testing.assert_close(*(torch.autograd.grad(each, columns[0])[0] for each in (loss, expected)))
