"""Advantages and policy losses of a user's own, which are named as `module:function`."""

import sys
from pathlib import Path
from typing import get_args

import pytest
import torch
from transformers import AutoModelForCausalLM

from repairgym import GroupRewards, InputError, TokenBatch
from repairgym.actors.learner import config, objectives
from repairgym.actors.learner.config import GrpoConfig, PpoConfig
from repairgym.actors.learner.objectives.plugins import try_plugins
from support import exported, manuals_advantage, plain_logprobs, take_step, tensors_of, uneven_groups

SGD = {"steps": 9, "lr": 0.5, "optimizer": "sgd", "max_grad_norm": 0, "kl_coefficient": 0}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the module `mine` in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "mine.py").write_text
    sys.modules.pop("mine", None)


def test_the_built_in_names_are_the_files_and_each_passes_the_trial():
    for folder, names in [("advantages", config._Advantage), ("policy_losses", config._PolicyLoss)]:
        files = Path(objectives.__file__).with_name(folder).glob("[!_]*.py")
        assert {path.stem for path in files} == set(get_args(names))
    for advantage in get_args(config._Advantage):
        for loss in get_args(config._PolicyLoss):
            try_plugins(GrpoConfig(advantage=advantage, policy_loss=loss), 2, torch.device("cpu"))


def test_a_step_with_the_manuals_advantage_and_an_own_loss_is_that_of_plain_autograd(write, new_learner, tiny_model):
    assert len(manuals_advantage().splitlines()) < 20
    loss = "def loss(tokens):\n    return -tokens.advantages * tokens.episode_means(tokens.logprobs) ** 2 / 10\n"
    write(f"{manuals_advantage()}\n{loss}")
    groups, plain, terms = uneven_groups(tiny_model), AutoModelForCausalLM.from_pretrained(tiny_model), []
    for group in groups:
        rewards = torch.tensor([sum(own) for own in group.rewards])
        lengths = [len(sample.action_ids) for sample in group.samples]
        for sample, above, length in zip(group.samples, rewards - rewards.quantile(0.5), lengths, strict=True):
            advantage = above * min(lengths) / length if above > 0 else above
            mean = plain_logprobs(plain, group.prompt_ids, sample.action_ids).mean()
            terms += [-advantage * mean**2 / 10] * length
    torch.stack(terms).mean().backward()
    expected = {name: (parameter - 0.5 * parameter.grad).detach() for name, parameter in plain.named_parameters()}
    objective = GrpoConfig(**SGD, advantage="mine:advantage", policy_loss="mine:loss")
    learner = new_learner(tiny_model, objective, micro_batch_tokens=64)
    learner.try_plugins(objective, 4)
    metrics = take_step(learner, *groups)
    assert metrics["grad_norm"] > 0.01 and "clipped" not in metrics
    torch.testing.assert_close(tensors_of(exported(learner)), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("setting", "result", "message"),
    [
        ("advantage", "1 / 0", r"the advantage mine:f failed at .*mine\.py:3: ZeroDivisionError"),
        ("advantage", "None", r"a number for each episode, of shape \[3\], but gave None"),
        ("advantage", "x.rewards.mean()", r"but gave one of shape \[\]"),
        ("advantage", "x.rewards / x.rewards.std()", r"gave \[inf, inf, inf\] for the rewards \[1.0, 1.0, 1.0\]"),
        ("advantage", "x.rewards, x.rewards.std()", "gave 0.0 as the bonuses' divisor"),
        ("advantage", "x.rewards, x.lengths", "as the bonuses' divisor"),
        ("policy_loss", "x.ratios", "the policy loss mine:f failed at .*no attribute 'ratios'"),
        ("policy_loss", "x.logprobs.mean()", "must return a tensor with a loss for each token"),
        ("policy_loss", "x.old_logprobs * x.advantages", "has no gradient"),
        ("policy_loss", "x.logprobs / x.advantages", "must be finite"),
        ("policy_loss", "(x.logprobs - x.old_logprobs).abs().sqrt()", "gradients .*nan.* must be finite"),
        ("policy_loss", "x.logprobs, True", "whether each token was clipped"),
    ],
)
def test_the_trial_finds_a_bad_result(write, setting, result, message):
    write(f"import torch\ndef f(x):\n    return {result}\n")
    with pytest.raises(InputError, match=message):
        try_plugins(GrpoConfig(**{setting: "mine:f"}), 3, torch.device("cpu"))


@pytest.mark.parametrize(("name", "cause"), [("mine:g", "no attribute 'g'"), ("nowhere:f", "No module named")])
def test_the_trial_finds_a_bad_name(write, name, cause):
    write("def f(x): ...\n")
    with pytest.raises(InputError, match=f"cannot import the policy loss {name}: .*{cause}"):
        try_plugins(PpoConfig(policy_loss=name), 1, torch.device("cpu"))


def test_a_result_that_goes_bad_after_the_trial_changes_no_weight(write, new_learner, tiny_model):
    write("def f(group):\n    return group.rewards / (len(group.rewards) - 1)\n")
    learner = new_learner(tiny_model, objective := GrpoConfig(**SGD, advantage="mine:f"))
    learner.try_plugins(objective, 4)
    before = tensors_of(exported(learner))
    with pytest.raises(InputError, match=r"the advantage mine:f gave \[inf\] for the rewards"):
        take_step(learner, *uneven_groups(tiny_model))  # One of the groups has a single episode.
    torch.testing.assert_close(tensors_of(exported(learner)), before, atol=0, rtol=0)


def test_running_out_of_memory_in_a_loss_is_not_taken_for_the_users_mistake(write):
    write("import torch\ndef f(tokens):\n    raise torch.OutOfMemoryError\n")
    with pytest.raises(torch.OutOfMemoryError):
        try_plugins(PpoConfig(policy_loss="mine:f"), 1, torch.device("cpu"))


def test_the_records_are_those_that_the_functions_are_given(write):
    write("seen = []\ndef f(x):\n    seen.append(type(x))\n    return x.rewards if len(seen) < 3 else x.logprobs\n")
    try_plugins(GrpoConfig(advantage="mine:f", policy_loss="mine:f"), 2, torch.device("cpu"))
    assert sys.modules["mine"].seen == [GroupRewards, GroupRewards, TokenBatch]
