"""DeepSpeed on two ranks, in Ray actors."""

from contextlib import closing

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.learner.config import DpoConfig, GrpoConfig, LearnerConfig, PpoConfig, RankingConfig, SftConfig
from repairgym.cluster.plan import Allocation
from repairgym.rewards.models.model_card import HEAD_FILE
from support import Replies, exported, outputs_of, plain_logprobs, take_step, tensors_of, uneven_groups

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
            config = LearnerConfig(ranks=2, micro_batch_tokens=64, **settings)
            pair._on_all("settings", "call", "__setattr__", "_config", config)
            return pair

        yield apply


def weights_of(ranks):
    return tensors_of(exported(ranks))


@pytest.mark.parametrize(
    ("stage", "offload"), [(0, "none"), (1, "none"), (2, "none"), (2, "optimizer"), (3, "none"), (3, "all")]
)
def test_one_step_equals_a_plain_full_batch_step(stage, offload, configure, tiny_model):
    groups, plain = uneven_groups(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model)
    logprobs = [plain_logprobs(plain, group.prompt_ids, s.action_ids) for group in groups for s in group.samples]
    (-torch.cat(logprobs).mean()).backward()
    expected = {name: (parameter - 0.5 * parameter.grad).detach() for name, parameter in plain.named_parameters()}
    ranks = configure(zero_stage=stage, offload=offload)
    ranks.begin(tiny_model, SftConfig(**SGD), 0)
    norm = torch.cat([parameter.grad.flatten() for parameter in plain.parameters()]).norm().item()
    assert take_step(ranks, *groups)["grad_norm"] == pytest.approx(norm, rel=1e-3)
    torch.testing.assert_close(weights_of(ranks), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("stage", "objective"),
    [
        *((stage, PpoConfig(**SGD | {"lr": 0.05}, epochs=2, minibatches=2)) for stage in (0, 2, 3)),
        (2, PpoConfig(**SGD | {"lr": 0.05}, center="group")),
        (3, GrpoConfig(**SGD | {"lr": 0.05}, minibatches=5)),  # In each update, one rank has nothing to do.
        (0, GrpoConfig(**SGD | {"lr": 0.05}, policy_loss="gspo", loss_average="sequence", minibatches=2)),
        (0, DpoConfig(**SGD | {"lr": 0.01})),
    ],
)
def test_two_ranks_with_a_share_each_equal_one_rank(stage, objective, configure, new_learner, tiny_model):
    groups = uneven_groups(tiny_model)
    if objective.kind == "dpo":
        groups = [Replies(group.prompt_ids, group.samples[:2]) for group in groups if len(group.samples) > 1]
    one, two = new_learner(tiny_model, objective), configure(zero_stage=stage)
    two.begin(tiny_model, objective, 0)
    ours, theirs = take_step(two, *groups), take_step(one, *groups)
    again = ours.pop("learner_tokens") - theirs.pop("learner_tokens")  # Both compute a divided group's prompt.
    assert 0 <= again <= getattr(objective, "epochs", 1) * sum(len(group.prompt_ids) for group in groups)
    assert ours == pytest.approx(theirs, abs=1e-4)
    torch.testing.assert_close(outputs_of(two, *groups), outputs_of(one, *groups), atol=5e-4, rtol=0)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_zero_3_ranks_with_skewed_data_step_sync_save_and_resume(lora, configure, tiny_model, tmp_path):
    lone = uneven_groups(tiny_model)[3]  # One sample: the second rank has nothing to do.
    skewed, objective = uneven_groups(tiny_model, version=-1), PpoConfig(steps=9, lr=1e-3)
    ranks = configure(zero_stage=3, lora=lora, gradient_checkpointing=True)
    ranks.begin(tiny_model, objective, 0)
    take_step(ranks, lone)
    first = ranks.export()
    ranks.ranks.save_checkpoint(str(tmp_path / "checkpoint"))
    take_step(ranks, *skewed)
    ranks.ranks.save_model(str(tmp_path / "model"))
    saved = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "model").named_parameters())
    torch.testing.assert_close(weights_of(ranks), saved, atol=0, rtol=0)
    if lora is not None:
        ranks.ranks.save_adapter(str(tmp_path / "adapter"))
        merged = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter").merge_and_unload()
        torch.testing.assert_close(dict(merged.named_parameters()), saved, atol=1e-6, rtol=0)
    assert (ranks.export().chunks == first.chunks) == (lora is not None)  # Only the adapter is sent again.

    ranks.begin(tiny_model, objective, 0)
    assert ranks.export().chunks != first.chunks
    ranks.ranks.load_checkpoint(str(tmp_path / "checkpoint"))
    take_step(ranks, *skewed)
    torch.testing.assert_close(weights_of(ranks), saved, atol=0, rtol=0)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_values_are_equal_after_a_reload_in_a_new_process(lora, configure, new_learner, tiny_model, tmp_path):
    groups, objective = uneven_groups(tiny_model), PpoConfig(steps=9, lr=1e-2, epochs=2)
    ranks = configure(lora=lora)
    ranks.begin(tiny_model, objective, 0)
    take_step(ranks, *groups)
    ranks.ranks.save_checkpoint(str(tmp_path))
    here = new_learner(tiny_model, objective, lora=lora)
    here.load_checkpoint(str(tmp_path))
    values = outputs_of(here, *groups)["values"]
    assert values.std() > 1e-3
    torch.testing.assert_close(values, outputs_of(ranks, *groups)["values"], atol=1e-5, rtol=0)


def test_a_reward_model_on_two_zero_3_ranks_equals_one_rank(configure, new_learner, tiny_model, tmp_path):
    groups, objective = uneven_groups(tiny_model), RankingConfig(**SGD | {"lr": 0.01})
    one, two = new_learner(tiny_model, objective), configure(zero_stage=3)
    two.begin(tiny_model, objective, 0)
    for _ in range(2):
        assert take_step(two, *groups) == pytest.approx(take_step(one, *groups), abs=1e-4)
    heads = []
    for learner in (one, two.ranks):
        learner.save_head(str(tmp_path))
        heads.append({name: tensor.clone() for name, tensor in load_file(tmp_path / HEAD_FILE).items()})
    torch.testing.assert_close(*heads, atol=1e-5, rtol=0)
