"""DeepSpeed on two ranks, in Ray actors."""

from contextlib import closing

import pytest
import ray
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from repairgym.actors.chunks import with_adapter
from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.learner.config import LearnerConfig, PpoConfig, RankingConfig, SftConfig
from repairgym.cluster.plan import Allocation
from support import plain_logprobs, tensors_of, uneven_groups

pytestmark = pytest.mark.slow
SGD = {"steps": 9, "lr": 0.5, "optimizer": "sgd", "max_grad_norm": 0}


@pytest.fixture(scope="module")
def configure(cluster):
    """One pair of ranks serves every test, since starting them is most of the time."""
    with closing(
        LearnerGroup(LearnerConfig(ranks=2, deadline_seconds=90), Allocation("learner", 2, 0.1, 0, 1))
    ) as pair:
        pair.wait_until_ready(200)

        def apply(**settings):
            pair.call("__setattr__", "_config", LearnerConfig(ranks=2, micro_batch_tokens=64, **settings))
            return pair

        yield apply


def weights_of(ranks):
    weights = ranks.export()
    return tensors_of(with_adapter(ray.get(weights.chunks), ray.get(weights.adapter)))


@pytest.mark.parametrize(
    ("stage", "offload"), [(0, "none"), (1, "none"), (2, "none"), (2, "optimizer"), (3, "none"), (3, "all")]
)
def test_one_step_equals_a_plain_full_batch_step(stage, offload, configure, tiny_model):
    groups, plain = uneven_groups(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)
    logprobs = [plain_logprobs(plain, group.prompt_ids, s.token_ids) for group in groups for s in group.samples]
    (-torch.cat(logprobs).mean()).backward()
    expected = {name: (parameter - 0.5 * parameter.grad).detach() for name, parameter in plain.named_parameters()}
    ranks = configure(zero_stage=stage, offload=offload)
    ranks.call("begin", tiny_model, SftConfig(**SGD), 0)
    ranks.call("step", *groups)
    torch.testing.assert_close(weights_of(ranks), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_ppo_on_two_ranks_equals_one_rank_with_the_value_loss(stage, configure, new_learner, tiny_model):
    groups, objective = uneven_groups(tiny_model), PpoConfig(**SGD | {"lr": 0.05}, epochs=2, minibatches=2)
    one, two = new_learner(tiny_model, objective), configure(zero_stage=stage)
    two.call("begin", tiny_model, objective, 0)
    assert two.call("step", *groups) == pytest.approx(one.step(*groups), abs=1e-4)
    torch.testing.assert_close(two.call("evaluate", *groups), one.evaluate(*groups), atol=5e-4, rtol=0)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_zero_3_ranks_with_skewed_data_step_sync_save_and_resume(lora, configure, tiny_model, tmp_path):
    lone = uneven_groups(tiny_model)[3]  # One sample: the second rank has nothing to do.
    skewed, objective = uneven_groups(tiny_model, version=-1), PpoConfig(steps=9, lr=1e-3)
    ranks = configure(zero_stage=3, lora=lora, gradient_checkpointing=True)
    ranks.call("begin", tiny_model, objective, 0)
    ranks.call("step", lone)
    first = ranks.export()
    ranks.call("save_checkpoint", tmp_path / "checkpoint")
    ranks.call("step", *skewed)
    ranks.call("save_model", tmp_path / "model")
    saved = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "model").named_parameters())
    torch.testing.assert_close(weights_of(ranks), saved, atol=0, rtol=0)
    assert (ranks.export().chunks == first.chunks) == (lora is not None)  # Only the adapter is sent again.

    ranks.call("begin", tiny_model, objective, 0)
    assert ranks.export().chunks != first.chunks
    ranks.call("load_checkpoint", tmp_path / "checkpoint")
    ranks.call("step", *skewed)
    torch.testing.assert_close(weights_of(ranks), saved, atol=0, rtol=0)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_values_are_equal_after_a_reload_in_a_new_process(lora, configure, new_learner, tiny_model, tmp_path):
    groups, objective = uneven_groups(tiny_model), PpoConfig(steps=9, lr=1e-2, epochs=2)
    ranks = configure(lora=lora)
    ranks.call("begin", tiny_model, objective, 0)
    ranks.call("step", *groups)
    ranks.call("save_checkpoint", tmp_path)
    here = new_learner(tiny_model, objective, lora=lora)
    here.load_checkpoint(tmp_path)
    values = here.evaluate(*groups)["values"]
    assert values.std() > 1e-3
    torch.testing.assert_close(values, ranks.call("evaluate", *groups)["values"], atol=1e-5, rtol=0)


def test_a_reward_model_on_two_zero_3_ranks_equals_one_rank(configure, new_learner, tiny_model, tmp_path):
    groups, objective = uneven_groups(tiny_model), RankingConfig(**SGD | {"lr": 0.01})
    one, two = new_learner(tiny_model, objective), configure(zero_stage=3)
    two.call("begin", tiny_model, objective, 0)
    for _ in range(2):
        assert two.call("step", *groups) == pytest.approx(one.step(*groups), abs=1e-4)
    one.save_head(tmp_path / "one")
    two.call("save_head", tmp_path / "two")
    torch.testing.assert_close(load_file(tmp_path / "two"), load_file(tmp_path / "one"), atol=1e-5, rtol=0)
