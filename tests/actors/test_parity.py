"""The learner's fast paths against plain PyTorch on unpadded rows. They need neither Ray nor a download.

`pytest -m gpu` runs them on a GPU, with a 1.5B configuration in the last one. Otherwise they run on the CPU.
"""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

from repairgym.actors.learner.config import GrpoConfig, PpoConfig
from repairgym.actors.learner.modeling import head, networks
from repairgym.actors.learner.objectives import losses
from support import exported, group_advantages, plain_logprobs, sample_of, take_step, tensors_of, uneven_groups

pytestmark = pytest.mark.gpu
SGD = {"steps": 9, "lr": 0.05, "optimizer": "sgd", "max_grad_norm": 0, "kl_coefficient": 0.5}
SMALL = {"vocab_size": 1300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
LARGE = {"vocab_size": 151936, "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
LARGE |= {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True}
OBJECTIVES = {
    "grpo": GrpoConfig(**SGD, temperature=0.7),
    "ppo": PpoConfig(**SGD, temperature=0.7, kl_target=None),
    "ppo, shared critic": PpoConfig(**SGD, temperature=0.7, kl_target=None, critic="shared"),
}


def random_model(kind, folder, **sizes):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    model.save_pretrained(folder)
    return model


class PlainLearner:
    def __init__(self, policy, config):
        self.policy, self.reference, self.config = policy, copy.deepcopy(policy), config
        self.critic = policy.model if getattr(config, "critic", "") == "shared" else copy.deepcopy(policy.model)
        self.head = torch.nn.Linear(policy.config.hidden_size, 1)
        torch.nn.init.zeros_(self.head.weight), torch.nn.init.zeros_(self.head.bias)
        self.optimizer = torch.optim.SGD(torch.nn.ModuleList([policy, self.critic, self.head]).parameters(), config.lr)

    def logprobs(self, network, group, sample):
        return plain_logprobs(network, group.prompt_ids, sample.action_ids, self.config.temperature)

    def as_sampled(self, group, version):
        own = [tuple(self.logprobs(self.policy, group, sample).tolist()) for sample in group.samples]
        samples = (sample_of(s.action_ids, p, s.stop_reason, version) for s, p in zip(group.samples, own, strict=True))
        return replace(group, samples=tuple(samples))

    def step(self, groups):
        config, pairs = self.config, [(group, sample) for group in groups for sample in group.samples]
        new, old = (torch.cat([self.logprobs(n, *pair) for pair in pairs]) for n in (self.policy, self.reference))
        lengths, gap = [len(sample.action_ids) for _, sample in pairs], old.detach() - new
        if config.kind == "grpo":
            scores = [group_advantages([sum(own) for own in group.rewards]) for group in groups]
            advantages = torch.cat(scores).repeat_interleave(torch.tensor(lengths))
            rest = config.kl_coefficient * (gap.exp() - 1 - gap)
        else:
            rows = [self.critic(torch.tensor([g.prompt_ids + s.action_ids]))[0][0] for g, s in pairs]
            values = self.head(torch.cat([row[-1 - n : -1] for row, n in zip(rows, lengths, strict=True)]))[:, 0]
            rewards = torch.tensor([reward for group in groups for own in group.rewards for reward in own])
            raw = losses.gae(rewards + config.kl_coefficient * gap, values, lengths, 1, config.gae_lambda).detach()
            advantages = (raw - raw.mean()) / raw.std(correction=0)
            rest = config.value_coefficient * 0.5 * (values - values.detach() - raw) ** 2
        self.optimizer.zero_grad()
        (rest - advantages * new).mean().backward()
        self.optimizer.step()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(("name", "budget"), [("grpo", 100), ("ppo", 100), ("ppo", 4096), ("ppo, shared critic", 100)])
def test_two_steps_end_where_plain_autograd_does(kind, name, budget, new_learner, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "_CPU_ELEMENTS", 1)  # The vocabulary is then three slices.
    monkeypatch.setattr(head, "_GPU_ELEMENTS", 1)
    plain = PlainLearner(random_model(kind, tmp_path, **SMALL, tie_word_embeddings=kind == "llama"), OBJECTIVES[name])
    learner = new_learner(str(tmp_path), plain.config, micro_batch_tokens=budget, precision="float32")
    groups = uneven_groups(tmp_path, vocabulary=1300)
    for version in range(2):
        groups = [plain.as_sampled(group, version) for group in groups]
        assert take_step(learner, *groups)["logprob_gap"] < 1e-4
        plain.step(groups)
    torch.testing.assert_close(tensors_of(exported(learner)), dict(plain.policy.named_parameters()), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", ["grpo", "ppo"])
@pytest.mark.parametrize("budget", [100, 4096])
def test_on_policy_each_token_passes_the_policy_once(name, budget, new_learner, tmp_path):
    random_model("llama", tmp_path, **SMALL)
    learner, seen = new_learner(str(tmp_path), OBJECTIVES[name], micro_batch_tokens=budget, precision="float32"), []
    learner._networks.policy.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].numel()))
    groups = uneven_groups(tmp_path, temperature=0.7)
    assert take_step(learner, *groups)["learner_tokens"] == sum(seen)
    assert sum(seen) < sum(len(g.prompt_ids) + sum(len(s.action_ids) for s in g.samples) for g in groups)


@pytest.mark.slow
@pytest.mark.parametrize("zero_stage", [0, 2, 3])
def test_in_bfloat16_shared_prompts_change_the_weights_as_plain_rows_do(zero_stage, new_learner, on_gpu, tmp_path):
    model = random_model("qwen2", tmp_path, **LARGE if on_gpu else SMALL | {"initializer_range": 0.05})
    before, changes = {name: tensor.detach().bfloat16() for name, tensor in model.named_parameters()}, []
    groups, objective = uneven_groups(tmp_path), GrpoConfig(**SGD | {"lr": 1.0})
    for share in (True, False):
        settings = {"precision": "bfloat16", "zero_stage": zero_stage, "share_prefixes": share}
        settings["micro_batch_tokens"] = 200
        learner = new_learner(str(tmp_path), objective, **settings)
        assert take_step(learner, *groups)["logprob_gap"] < 0.05
        after = tensors_of(exported(learner))
        changes.append(torch.cat([(after[name] - tensor).float().flatten() for name, tensor in before.items()]))
    assert (changes[0] - changes[1]).norm() < 0.1 * changes[1].norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{}, {"zero_stage": 3}, {"zero_stage": 3, "lora": {"rank": 4}, "gradient_checkpointing": True}]
)
def test_onednn_changes_the_weights_as_the_default_library_does(settings, new_learner, on_gpu, tmp_path, monkeypatch):
    if on_gpu:
        pytest.skip("oneDNN is for CPUs")
    random_model("qwen2", tmp_path, **SMALL | {"hidden_size": 512, "intermediate_size": 512, "initializer_range": 0.05})
    groups, weights = uneven_groups(tmp_path, temperature=0.7), []
    for in_onednn in (True, False):
        monkeypatch.setattr(networks, "prefers_onednn", lambda answer=in_onednn: answer)
        learner = new_learner(str(tmp_path), OBJECTIVES["ppo"], **settings)
        with torch.profiler.profile() as profiler:
            take_step(learner, *groups)
        assert any(event.key == "aten::mkldnn_linear_backward" for event in profiler.key_averages()) == in_onednn
        weights.append(tensors_of(exported(learner)))
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)
