"""QLoRA, with bitsandbytes' real kernels."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from repairgym.actors.learner.config import GrpoConfig, SftConfig
from repairgym.actors.learner.modeling.quantization import QuantizedLinear
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.engines import make_sampler
from repairgym.actors.rollout.sampler import ModelSource
from support import exported, plain_logprobs, take_step, uneven_groups

QLORA, SFT, TEXT = {"rank": 4, "quantization": "nf4"}, SftConfig(steps=9, lr=1e-3), tuple(range(5, 45))


@pytest.fixture
def trained(new_learner, tiny_model):
    learner = new_learner(tiny_model, SFT, lora=QLORA)
    before = learner.score(TEXT)
    losses = [take_step(learner, *uneven_groups(tiny_model))["loss"] for _ in range(3)]
    assert losses == sorted(losses, reverse=True)
    assert learner.score(TEXT) != pytest.approx(before, abs=5e-3)
    return learner


def test_the_frozen_layers_take_four_bits_a_weight(trained):
    layers = [layer for layer in trained.policy.modules() if isinstance(layer, QuantizedLinear)]
    assert len(layers) == 2 * 7
    assert all(layer._codes.nbytes == layer.shape.numel() // 2 and not [*layer.parameters()] for layer in layers)


def test_the_sampler_and_the_saved_model_are_the_policy_that_was_trained(trained, tiny_model, tmp_path):
    sampler = make_sampler(RolloutConfig(backend="transformers"), ModelSource(tiny_model, 200, has_weights=False))
    sampler.load_weights(3, *exported(trained))
    trained.save_model(str(tmp_path))
    saved = plain_logprobs(AutoModelForCausalLM.from_pretrained(tmp_path), TEXT[:1], TEXT[1:]).tolist()
    assert [sampler.score(TEXT), saved] == [pytest.approx(trained.score(TEXT), abs=1e-4)] * 2


def test_what_a_stage_learnt_is_not_rounded_away_by_the_next_ones(trained, new_learner, tiny_model, tmp_path):
    learner = trained
    for number in "12":
        learner.save_model(str(tmp_path / number))
        expected = learner.score(TEXT)
        learner = new_learner(str(tmp_path / number), GrpoConfig(steps=9, lr=1e-3), lora=QLORA)
        assert learner.score(TEXT) == pytest.approx(expected, abs=1e-4)
        take_step(learner, *uneven_groups(tiny_model, version=-1))


def test_a_checkpoint_resumes(trained, new_learner, tiny_model, tmp_path):
    trained.save_checkpoint(str(tmp_path))
    (resumed := new_learner(tiny_model, SFT, lora=QLORA)).load_checkpoint(str(tmp_path))
    for learner in (trained, resumed):
        take_step(learner, *uneven_groups(tiny_model))
    torch.testing.assert_close(resumed.score(TEXT), trained.score(TEXT))
