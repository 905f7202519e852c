from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

from repairgym.actors.experience import Experience, Trajectory
from repairgym.actors.learner.config import DpoConfig, GrpoConfig, PpoConfig, RankingConfig, SftConfig
from repairgym.actors.learner.weights import plan_chunks
from repairgym.actors.scorer.worker import Scorer
from repairgym.common.errors import InfrastructureError
from repairgym.envs.policy import Turn
from repairgym.rewards.models.examples import Ranking
from repairgym.rewards.models.model_card import CARD_FILE, HEAD_FILE, ModelCard
from support import (
    Replies,
    exported,
    group_advantages,
    outputs_of,
    plain_logprobs,
    random_reward_model,
    sample_of,
    take_step,
    tensors_of,
    uneven_groups,
)

SGD = {"steps": 9, "lr": 0.5, "optimizer": "sgd", "max_grad_norm": 0}
ARCHITECTURES = {
    "llama": (transformers.LlamaConfig, {}, True),
    "qwen2": (transformers.Qwen2Config, {}, True),
    "qwen3": (transformers.Qwen3Config, {}, True),
    "mistral": (transformers.MistralConfig, {"sliding_window": None}, True),
    "sliding window": (transformers.MistralConfig, {"sliding_window": 8}, True),
    "scaled logits": (transformers.GraniteConfig, {"logits_scaling": 0.1}, False),
}


def weights_of(learner):
    return tensors_of(exported(learner))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_packed_log_probabilities_equal_plain_ones(name, new_learner, tmp_path):
    kind, settings, shares = ARCHITECTURES[name]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = kind(
        vocab_size=300, num_hidden_layers=2, initializer_range=0.2, attention_dropout=0.3, **sizes, **settings
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    groups, learner = uneven_groups(tmp_path), new_learner(str(tmp_path), SftConfig(steps=1))
    plain = [logprob for group in groups for sample in group.samples for logprob in sample.logprobs]
    assert outputs_of(learner, *groups)["logprobs"].tolist() == pytest.approx(plain, abs=1e-3)
    assert (not learner.begin(str(tmp_path), SftConfig(steps=1), 0)) == shares


def test_changing_one_packed_sample_leaves_another_unchanged(new_learner, tiny_model):
    learner = new_learner(tiny_model, SftConfig(steps=1))
    first, second = (
        outputs_of(learner, Replies((5, 6, 7), (sample_of(other), sample_of((90, 91, 0)))))["logprobs"]
        for other in [(10, 11, 12), (20, 21, 22)]
    )
    assert torch.equal(first[3:], second[3:])
    assert not torch.allclose(first[:3], second[:3])


def test_the_end_token_is_trained_on_though_it_is_also_padding(new_learner, tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    assert tokenizer.pad_token_id == tokenizer.eos_token_id == 0
    learner = new_learner(tiny_model, GrpoConfig(**SGD | {"lr": 0.01}, max_logprob_gap=99))
    # Only the end token is rewarded.
    group = Replies((5, 6), (sample_of((0,), (-5.0,)), sample_of((8, 9), (-5.0, -5.0), "length")), ((1.0,), (0.0, 0.0)))
    before = outputs_of(learner, group)["logprobs"][0]
    take_step(learner, group)
    assert outputs_of(learner, group)["logprobs"][0] > before


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_values_do_not_depend_on_temperature(critic, new_learner, tiny_model, tmp_path):
    trained = new_learner(tiny_model, PpoConfig(**SGD, critic=critic))
    take_step(trained, *(groups := uneven_groups(tiny_model)))
    trained.save_checkpoint(str(tmp_path))
    cooler = new_learner(tiny_model, PpoConfig(**SGD, critic=critic, temperature=0.5))
    cooler.load_checkpoint(str(tmp_path))
    warm, cool = outputs_of(trained, *groups), outputs_of(cooler, *groups)
    assert warm["values"].std() > 1e-3
    assert torch.equal(warm["values"], cool["values"])
    assert not torch.allclose(warm["logprobs"], cool["logprobs"])


@pytest.mark.parametrize("objective", [SftConfig(**SGD), PpoConfig(**SGD), GrpoConfig(**SGD)], ids=lambda o: o.kind)
def test_gradients_do_not_depend_on_micro_batches_or_checkpointing(objective, new_learner, tiny_model):
    groups, results = uneven_groups(tiny_model), []
    for budget, checkpointing in [(100_000, False), (700, True), (1, False)]:
        learner = new_learner(tiny_model, objective, micro_batch_tokens=budget, gradient_checkpointing=checkpointing)
        take_step(learner, *groups)
        results.append((weights_of(learner), outputs_of(learner, *groups)))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_the_reference_stays_and_the_saved_model_is_the_trained_one(lora, new_learner, tiny_model, tmp_path):
    groups, learner = uneven_groups(tiny_model), new_learner(tiny_model, GrpoConfig(**SGD), lora=lora)
    before = outputs_of(learner, *groups)
    take_step(learner, *groups)
    after = outputs_of(learner, *groups)
    torch.testing.assert_close(after["reference_logprobs"], before["logprobs"])
    assert (after["logprobs"] - before["logprobs"]).abs().mean() > 0.01
    learner.save_model(str(tmp_path))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    plain = torch.cat([plain_logprobs(saved, g.prompt_ids, sample.action_ids) for g in groups for sample in g.samples])
    torch.testing.assert_close(plain, after["logprobs"], atol=1e-4, rtol=0)


def test_a_drifted_sampler_stops_the_run(new_learner, tiny_model):
    with pytest.raises(InfrastructureError, match="logprob_gap"):
        take_step(new_learner(tiny_model, GrpoConfig(**SGD)), *uneven_groups(tiny_model, temperature=0.3))


def test_stale_samples_are_weighted_by_their_truncated_importance_ratio(new_learner, tiny_model):
    stale, plain = (
        uneven_groups(tiny_model, 0.3, version=-1),
        transformers.AutoModelForCausalLM.from_pretrained(tiny_model),
    )
    terms, ratios = [], []
    for group in stale:
        advantages = group_advantages([sum(own) for own in group.rewards])
        for sample, advantage in zip(group.samples, advantages, strict=True):
            logprobs = plain_logprobs(plain, group.prompt_ids, sample.action_ids)
            ratios.append((logprobs.detach() - torch.tensor(sample.logprobs)).exp())
            terms.append(ratios[-1].clamp(max=1.5) * advantage * logprobs)
    assert torch.cat(ratios).min() < 0.5 < 2 < torch.cat(ratios).max()
    (-torch.cat(terms).mean()).backward()
    learner = new_learner(tiny_model, GrpoConfig(**SGD, kl_coefficient=0, max_correction=1.5))
    take_step(learner, *stale)
    expected = {name: (parameter - 0.5 * parameter.grad).detach() for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(weights_of(learner), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_only_the_actions_of_an_episode_of_several_turns_have_a_loss(share_prefixes, new_learner, tiny_model):
    turns = [Turn("", "stop", (5, 6), (7, 8, 0)), Turn("", "stop", (20, 21, 22), (9, 0))]
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    logprobs = plain_logprobs(plain, (5, 6), (7, 8, 0, 20, 21, 22, 9, 0))[[0, 1, 2, 6, 7]]
    (-logprobs.mean()).backward()
    learner = new_learner(tiny_model, SftConfig(**SGD), share_prefixes=share_prefixes)
    take_step(learner, Experience.of((5, 6), [Trajectory.of(turns)]))
    expected = {name: (parameter - 0.5 * parameter.grad).detach() for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(weights_of(learner), expected, atol=1e-5, rtol=1e-4)


def test_tied_groups_can_be_skipped_unless_all_are_tied(new_learner, tiny_model):
    groups = uneven_groups(tiny_model)
    tied = [replace(g, rewards=tuple((*reply[:-1], 1.0) for reply in g.rewards)) for g in groups]
    skipping, plain = (new_learner(tiny_model, PpoConfig(**SGD, skip_tied_groups=skip)) for skip in (True, False))
    assert (
        take_step(skipping, *groups[:2], *tied[2:])["groups_trained"]
        == take_step(plain, *groups[:2])["groups_trained"]
        == 2
    )
    torch.testing.assert_close(weights_of(skipping), weights_of(plain))
    assert take_step(new_learner(tiny_model, GrpoConfig(**SGD, skip_tied_groups=True)), *tied)["groups_trained"] == 5


def test_bfloat16_steps_close_to_float32(new_learner, tiny_model):
    groups, objective = uneven_groups(tiny_model), PpoConfig(steps=2, lr=1e-3)
    half = new_learner(tiny_model, objective, precision="bfloat16", zero_stage=2)
    full = new_learner(tiny_model, objective)
    assert take_step(half, *groups)["value_loss"] == pytest.approx(take_step(full, *groups)["value_loss"], rel=0.02)
    assert {tensor.dtype for tensor in weights_of(half).values()} == {torch.bfloat16}
    assert (outputs_of(half, *groups)["logprobs"] - outputs_of(full, *groups)["logprobs"]).abs().mean() < 0.05


def test_chunks_are_bounded_and_hold_every_tensor(new_learner, tiny_model):
    weights = new_learner(tiny_model, SftConfig(steps=1)).weights()
    chunks = plan_chunks(weights, 60_000)
    assert [weight.name for chunk in chunks for weight in chunk] == [weight.name for weight in weights]
    assert all(len(chunk) == 1 or sum(w.num_bytes for w in chunk) <= 60_000 for chunk in chunks)
    assert 1 < len(chunks) < len(weights)


@pytest.mark.parametrize(("pooling", "imitation", "likelihood"), [("last", 0, 0), ("mean", 0.5, 0.02)])
def test_a_reward_model_steps_as_plain_autograd_does_and_scores_alike_once_saved(
    pooling, imitation, likelihood, new_learner, tiny_model, tmp_path
):
    targets = [(1.0, 0.2, 0.2), (0.0, 0.6), (0.3, 0.3)]
    texts = ("-a\n+b", "-a\n+c + 1", "a much longer change than those")
    rankings = [Ranking("t", f"task {n}\n", texts[: len(own)], own) for n, own in enumerate(targets)]
    encoded = Scorer().encode(rankings, tiny_model)
    groups = [
        Replies(tuple(g.prompt_ids.tolist()), [sample_of(tuple(t.token_ids.tolist())) for t in g.trajectories])
        for g in encoded
    ]
    config = RankingConfig(
        **SGD | {"lr": 0.01}, regression=0.7, pooling=pooling, imitation=imitation, likelihood=likelihood
    )
    learner = new_learner(tiny_model, config, micro_batch_tokens=16)  # Pairs are split between micro-batches.
    plain, head = transformers.AutoModelForCausalLM.from_pretrained(tiny_model), torch.nn.Linear(64, 1)
    torch.nn.init.zeros_(head.weight), torch.nn.init.zeros_(head.bias)
    optimizer = torch.optim.SGD([*plain.parameters(), *head.parameters()], lr=0.01)

    def logprobs(group):
        return [plain_logprobs(plain, group.prompt_ids, sample.action_ids[:-1]) for sample in group.samples]

    def token_scores(group):
        rows = (plain.model(torch.tensor([group.prompt_ids + s.action_ids[:-1]]))[0][0] for s in group.samples)
        values = [head(row[-1 if pooling == "last" else len(group.prompt_ids) - 1 :]) for row in rows]
        return [own + likelihood * text.sum() for own, text in zip(values, logprobs(group), strict=True)]

    def scores(group):
        return torch.stack([own.mean() for own in token_scores(group)])

    for _ in range(3):
        a, b, _ = map(scores, groups)
        ranking = -(logsigmoid(a[0] - a[1:]).mean() + logsigmoid(b[1] - b[0])) / 2
        each = zip((own for group in groups for own in token_scores(group)), sum(targets, ()), strict=True)
        error = torch.stack([(own - target).square().mean() for own, target in each]).mean()
        optimizer.zero_grad()
        (ranking + 0.7 * error - imitation * logprobs(groups[0])[0].mean()).backward()
        optimizer.step()
        take_step(learner, *encoded)
    torch.testing.assert_close(weights_of(learner), dict(plain.named_parameters()), atol=1e-5, rtol=1e-4)
    learner.save_model(str(tmp_path))
    learner.save_head(str(tmp_path))
    card = ModelCard(kind="line_reward", reads="diff", pooling=pooling, likelihood=likelihood)
    (tmp_path / CARD_FILE).write_text(card.model_dump_json())
    assert Scorer().rank(rankings[0], str(tmp_path)) == pytest.approx(scores(groups[0]).tolist(), abs=1e-4)


def test_dpo_steps_as_plain_autograd_does(new_learner, tiny_model):
    pairs = [
        Replies(group.prompt_ids, group.samples[:2]) for group in uneven_groups(tiny_model) if len(group.samples) > 1
    ]
    learner = new_learner(tiny_model, DpoConfig(**SGD | {"lr": 0.05}, beta=0.2), micro_batch_tokens=16)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.05)

    def log_ratio(group, sample):
        return plain_logprobs(plain, group.prompt_ids, sample.action_ids).sum() - sum(sample.logprobs)

    for _ in range(3):
        margins = torch.stack([log_ratio(g, g.samples[0]) - log_ratio(g, g.samples[1]) for g in pairs])
        optimizer.zero_grad()
        (loss := -logsigmoid(0.2 * margins).mean()).backward()
        optimizer.step()
        assert take_step(learner, *pairs)["loss"] == pytest.approx(loss.item(), abs=1e-4)
    assert loss.item() < 0.6
    torch.testing.assert_close(weights_of(learner), dict(plain.named_parameters()), atol=1e-5, rtol=1e-4)


def test_zero_3_looks_for_no_program_on_the_path(new_learner, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "numactl").touch()  # Running this is refused, as is a search of a folder that the user cannot read.
    monkeypatch.setenv("PATH", str(tmp_path))
    groups = uneven_groups(tiny_model)
    plain = take_step(new_learner(tiny_model, SftConfig(**SGD)), *groups)["loss"]
    assert take_step(new_learner(tiny_model, SftConfig(**SGD), zero_stage=3), *groups)["loss"] == pytest.approx(plain)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("zero_stage", [0, 1, 2, 3])
def test_an_update_with_a_gradient_that_is_not_finite_is_skipped_and_counted(
    zero_stage, precision, new_learner, tiny_model
):
    groups = uneven_groups(tiny_model)[:2]
    learner = new_learner(tiny_model, SftConfig(steps=9, lr=1e-2), zero_stage=zero_stage, precision=precision)
    before = weights_of(learner)

    def spoil_gradient(layer, inputs, output):
        output.register_hook(lambda gradient: gradient * torch.nan)

    with learner.policy.model.layers[0].mlp.register_forward_hook(spoil_gradient):
        assert take_step(learner, *groups)["skipped_updates"] == 1
    torch.testing.assert_close(weights_of(learner), before, atol=0, rtol=0)
    assert not take_step(learner, *groups).get("skipped_updates")
    after = weights_of(learner)
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert any(not tensor.equal(before[name]) for name, tensor in after.items())


@pytest.mark.parametrize("critic", ["separate", "shared"])
def test_during_the_warm_up_only_the_critic_learns(critic, new_learner, tiny_model):
    objective = PpoConfig(steps=9, lr=1e-2, weight_decay=0.1, critic=critic, critic_warmup_steps=2)
    groups, learner = uneven_groups(tiny_model, version=-1), new_learner(tiny_model, objective)
    before = weights_of(learner)
    for _ in range(2):
        take_step(learner, *groups)
    torch.testing.assert_close(weights_of(learner), before, atol=0, rtol=0)
    assert outputs_of(learner, *groups)["values"].mean() > 0.01
    take_step(learner, *groups)
    assert not any(torch.equal(tensor, before[name]) for name, tensor in weights_of(learner).items())


def test_the_metrics_say_how_stale_capped_and_clipped_the_tokens_were(new_learner, tiny_model):
    fresh = take_step(new_learner(tiny_model, GrpoConfig(**SGD)), *uneven_groups(tiny_model))
    assert (fresh["staleness"], fresh["capped"], fresh["clipped"]) == (0, 0, 0)
    groups, learner = uneven_groups(tiny_model, 0.3, version=-2), new_learner(tiny_model, GrpoConfig(**SGD, epochs=2))
    sampled = torch.tensor([each for group in groups for sample in group.samples for each in sample.logprobs])
    capped = ((outputs_of(learner, *groups)["logprobs"] - sampled).exp() > 2).float().mean().item()
    stale = take_step(learner, *groups)
    assert (stale["staleness"], stale["capped"]) == pytest.approx((2, capped)) and capped > 0
    assert 0 < stale["clipped"] < 0.5  # Nothing is clipped in the first of the two epochs.


def test_a_reward_model_goes_on_from_its_head_only_if_asked(new_learner, tiny_model, tmp_path):
    folder, group = random_reward_model(tiny_model, tmp_path, "sequence_reward"), uneven_groups(tiny_model)[0]
    kept = new_learner(folder, RankingConfig(steps=1, keep_head=True))
    assert outputs_of(kept, group)["values"].abs().min() > 0
    kept.save_head(str(tmp_path / "saved"))
    torch.testing.assert_close(load_file(tmp_path / "saved" / HEAD_FILE), load_file(tmp_path / HEAD_FILE))
    assert not outputs_of(new_learner(folder, RankingConfig(steps=1)), group)["values"].any()
