"""Ranks that divide a micro-batch's tokens or a layer's experts, against one rank that has them all."""

from contextlib import closing, contextmanager

import pytest
import torch
from architectures import save_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from repairgym.actors.learner.actor import LearnerGroup, rank_among
from repairgym.actors.learner.config import DpoConfig, GrpoConfig, LearnerConfig, PpoConfig, RankingConfig, SftConfig
from repairgym.actors.learner.layout import check_layout
from repairgym.cluster.plan import Allocation
from repairgym.common import InputError
from support import Replies, exported, outputs_of, take_step, tensors_of, uneven_groups

SGD = {"steps": 9, "lr": 0.05, "optimizer": "sgd", "max_grad_norm": 0}
GRPO, PPO = GrpoConfig(**SGD, max_logprob_gap=99), PpoConfig(**SGD, max_logprob_gap=99)
LORA = {"lora": {"rank": 4}}
SAVINGS = {"offload_activations": True, "mlp_tile_tokens": 24}
MIXTURES = ["qwen3_moe", "mixtral", "gpt_oss", "qwen3_5_moe"]


@contextmanager
def started(count):
    """Yields a function that gives the same ranks other settings, since starting them is most of the time."""
    config = LearnerConfig(ranks=count, deadline_seconds=120)
    with closing(LearnerGroup(config, Allocation("learner", count, 0.1, 0, 1))) as ranks:
        ranks.wait_until_ready(300)

        def configure(**settings):
            ranks._config = LearnerConfig(ranks=count, **{"micro_batch_tokens": 64} | settings)
            ranks._on_all("settings", "call", "__setattr__", "_config", ranks._config)
            return ranks

        yield configure


@pytest.fixture(scope="module")
def two_ranks(cluster):
    with started(2) as configure:
        yield configure


def weights_of(learner):
    return tensors_of(exported(learner))


def assert_steps_alike(many, one, groups):
    """After two steps of SGD, each weight has changed as on one rank, so the gradients were the same."""
    before = weights_of(one)
    for _ in range(2):
        ours, theirs = take_step(many, *groups), take_step(one, *groups)
        del ours["learner_tokens"], theirs["learner_tokens"]  # They depend on how often a prompt is computed.
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-4)
    ours, theirs = weights_of(many), weights_of(one)
    assert ours.keys() == theirs.keys()
    assert any((theirs[name] != start).any() for name, start in before.items())
    for name, start in before.items():
        assert (ours[name] - theirs[name]).norm() <= 1e-3 * (theirs[name] - start).norm() + 1e-6, name


@pytest.fixture
def compare(two_ranks, new_learner, tmp_path):
    def run(architecture, objective, settings, choose=lambda groups: groups, ranks=two_ranks, **changes):
        model = save_tiny_model(architecture, tmp_path, **changes)
        many = ranks(**settings)
        many.begin(model, objective, 0)
        one = new_learner(model, objective, lora=settings.get("lora"))
        assert_steps_alike(many, one, choose(uneven_groups(model)))

    return run


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen2", "qwen3_5", *MIXTURES])
def test_sequence_parallelism_gives_the_gradients_of_one_rank(architecture, compare):
    compare(architecture, GRPO, {"sequence_parallel": 2})


@pytest.mark.slow
def test_sequence_parallelism_repeats_a_lone_key_and_value_head(compare):
    compare("qwen3", GRPO, {"sequence_parallel": 2}, num_key_value_heads=1)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "heads", "key_heads"), [("qwen3", 9, 3), ("gpt_oss", 3, 1)])
def test_sequence_parallelism_pads_heads_that_the_ranks_cannot_divide(architecture, heads, key_heads, compare):
    compare(architecture, GRPO, {"sequence_parallel": 2}, num_attention_heads=heads, num_key_value_heads=key_heads)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "objective", "settings"),
    [
        ("qwen3", PPO.model_copy(update={"epochs": 2, "minibatches": 2}), {"zero_stage": 2}),
        ("qwen3", PPO, {"zero_stage": 3, **LORA, **SAVINGS}),
        ("qwen3_5", SftConfig(**SGD), {"zero_stage": 3, **SAVINGS}),
        ("gpt_oss", SftConfig(**SGD), {"zero_stage": 3, **SAVINGS}),
        ("llama", GRPO.model_copy(update={"policy_loss": "gspo", "loss_average": "sequence"}), SAVINGS),
        ("llama", RankingConfig(**SGD | {"lr": 0.002}, likelihood=0.1), {}),
    ],
)
def test_sequence_parallelism_goes_with_other_objectives_and_savings(architecture, objective, settings, compare):
    compare(architecture, objective, {"sequence_parallel": 2, **settings})


@pytest.mark.slow
def test_sequence_parallelism_trains_on_pairs(compare):
    def pairs(groups):
        return [Replies(group.prompt_ids, group.samples[:2]) for group in groups if len(group.samples) > 1]

    compare("llama", DpoConfig(**SGD), {"sequence_parallel": 2}, pairs)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MIXTURES)
def test_expert_parallelism_gives_the_gradients_of_one_rank(architecture, compare):
    compare(architecture, GRPO, {"expert_parallel": 2})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        (PPO, {"sequence_parallel": 2, **SAVINGS}),
        (PPO, {"zero_stage": 0, **LORA, **SAVINGS}),
        (GRPO.model_copy(update={"max_grad_norm": 0.01, "lr": 5.0, "minibatches": 5}), {"offload": "optimizer"}),
    ],
)
def test_expert_parallelism_goes_with_other_objectives_and_savings(objective, settings, compare):
    compare("qwen3_moe", objective, {"expert_parallel": 2, **settings})


@pytest.mark.slow
@pytest.mark.parametrize("objective", [GRPO, PPO.model_copy(update={"center": "group", "epochs": 2})])
def test_two_ranks_divide_a_lone_group(objective, compare):
    compare("llama", objective, {"zero_stage": 2}, lambda groups: groups[:1])


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_moe"])
def test_under_zero_3_ranks_may_have_different_numbers_of_tiles(architecture, compare):
    compare(architecture, PPO, {"zero_stage": 3, "mlp_tile_tokens": 24})


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_moe", "gpt_oss"])
def test_under_zero_3_checkpointing_computes_frozen_layers_again(architecture, compare):
    compare(architecture, GRPO, {"zero_stage": 3, "gradient_checkpointing": True, **LORA})


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"expert_parallel": 2},
        {"expert_parallel": 2, "precision": "bfloat16"},
        {"expert_parallel": 2, "sequence_parallel": 2, **LORA},
        {"zero_stage": 3, "gather_ranks": 2, **LORA},
    ],
)
def test_a_divided_mixture_is_saved_whole_and_resumes(settings, two_ranks, tiny_model, tmp_path):
    model, objective = save_tiny_model("qwen3_moe", tmp_path / "base", tiny_model), PpoConfig(steps=9, lr=1e-2)
    groups, ranks = uneven_groups(model, version=-1), two_ranks(**settings)
    ranks.begin(model, objective, 0)
    take_step(ranks, *groups)
    ranks.ranks.save_checkpoint(str(tmp_path / "checkpoint"))
    take_step(ranks, *groups)
    ranks.ranks.save_model(str(tmp_path / "model"))
    saved = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "model").named_parameters())
    torch.testing.assert_close(weights_of(ranks), saved, atol=0, rtol=0)
    ranks.begin(model, objective, 0)
    ranks.ranks.load_checkpoint(str(tmp_path / "checkpoint"))
    take_step(ranks, *groups)
    torch.testing.assert_close(weights_of(ranks), saved, atol=0, rtol=0)


@pytest.mark.slow
def test_four_ranks_in_sets_of_two_give_the_gradients_of_one_rank(compare):
    with started(4) as four:
        compare("qwen3_moe", PPO, {"sequence_parallel": 2, "expert_parallel": 2, **SAVINGS}, ranks=four)
        compare("qwen3_moe", GRPO, {"sequence_parallel": 4, "expert_parallel": 2}, ranks=four)
        compare("qwen3", PPO, {"zero_stage": 3, "gather_ranks": 2, "sequence_parallel": 2}, ranks=four, hidden_size=512)


@pytest.mark.slow
def test_a_layout_that_the_model_cannot_have_is_refused_at_the_start(two_ranks, tiny_model):
    with pytest.raises(InputError, match="expert_parallel is for a mixture of experts"):
        two_ranks(expert_parallel=2).begin(tiny_model, SftConfig(steps=1), 0)


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_oss"])
@pytest.mark.parametrize("share_prefixes", [True, False])
def test_tiles_change_no_gradient(architecture, share_prefixes, new_learner, tmp_path):
    model = save_tiny_model(architecture, tmp_path)
    saving = new_learner(model, PPO, share_prefixes=share_prefixes, **SAVINGS)
    sizes = []
    layer = saving.policy.model.layers[0].mlp
    inner = layer.router if architecture == "gpt_oss" else layer.up_proj
    inner.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[-2]))
    assert_steps_alike(saving, new_learner(model, PPO), uneven_groups(model))
    assert max(sizes) <= SAVINGS["mlp_tile_tokens"]


@pytest.mark.parametrize(
    ("model", "settings", "complaint"),
    [
        (("qwen3_5_text", {"linear_num_key_heads": 2}), {"sequence_parallel": 4}, "2 key heads of linear attention"),
        (("gemma2", {}), {"sequence_parallel": 2}, "sequence_parallel does not support models of the type gemma2"),
        (("gpt2", {}), {"mlp_tile_tokens": 64}, "mlp_tile_tokens does not support models of the type gpt2"),
        (("mixtral", {"num_local_experts": 6}), {"expert_parallel": 4}, "does not divide the model's 6 experts"),
        (("mixtral", {}), {"expert_parallel": 2, "lora": {"modules": ["down_proj"]}}, "on the experts' down_proj"),
    ],
)
def test_an_impossible_layout_is_refused_by_name(model, settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        check_layout(LearnerConfig(ranks=4, **settings), AutoConfig.for_model(model[0], **model[1]))


def test_the_ranks_of_a_node_are_consecutive():
    nodes = ["b", "a", "b", "c", "a", "c"]
    assert [rank_among(nodes, number) for number in range(6)] == [0, 2, 1, 4, 3, 5]


@pytest.mark.parametrize("quantization", ["none", "nf4"])
def test_a_lora_critic_shares_the_frozen_weights_and_no_checkpoint_holds_them(
    quantization, new_learner, tiny_model, tmp_path
):
    learner = new_learner(tiny_model, PPO, lora={"rank": 4, "quantization": quantization})
    networks, groups = learner._networks, uneven_groups(tiny_model)
    of_policy = set(map(id, networks.policy.parameters()))
    assert all((id(each) in of_policy) != each.requires_grad for each in networks.critic.parameters())
    before = outputs_of(learner, *groups)
    for _ in range(2):
        take_step(learner, *groups)
    torch.testing.assert_close(outputs_of(learner, *groups)["reference_logprobs"], before["logprobs"])
    learner.save_checkpoint(str(tmp_path))
    saved = torch.load(next(tmp_path.rglob("*model_states.pt")), weights_only=False)["module"]
    assert saved.keys() == {name for name, each in networks.named_parameters() if each.requires_grad}
    name = "layers.0.mlp.up_proj.lora_B.default.weight"
    assert saved[f"critic.{name}"].any()
    assert not torch.equal(saved[f"critic.{name}"], saved[f"policy.model.{name}"])


def test_the_reference_pass_computes_no_adapter(new_learner, tiny_model):
    learner, calls = new_learner(tiny_model, GRPO, **LORA), []
    layer = learner.policy.model.layers[0].mlp.up_proj
    layer.base_layer.register_forward_hook(lambda *_: calls.append("weights"))
    layer.lora_A["default"].register_forward_hook(lambda *_: calls.append("adapter"))
    take_step(learner, *uneven_groups(tiny_model))
    assert calls == ["weights", "weights", "adapter"]
