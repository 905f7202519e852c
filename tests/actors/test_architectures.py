"""Every supported architecture: shared prompts against plain rows, and training with both samplers."""

import json
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers
from architectures import SETTINGS, save_tiny_model
from safetensors.torch import load_file, save_file

from repairgym.actors.attention.tree import SHARED_ARCHITECTURES
from repairgym.actors.learner import saving
from repairgym.actors.learner.config import LoraConfig, PpoConfig, SftConfig
from repairgym.actors.models import load_network
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.engines import make_sampler
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampling
from support import Replies, exported, outputs_of, plain_logprobs, sample_of, take_step, tensors_of, uneven_groups

SGD = {"steps": 9, "optimizer": "sgd", "max_grad_norm": 0}
PROMPTS = [Prompt(tuple(range(2, 150)), (1, 2, 3)), Prompt((2, 3, 9), (4, 5))]
LORA = {"rank": 4}
# `make check` runs only those that differ most from Llama, which other tests use.
EVERY = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in ("qwen3_moe", "qwen3_5", "gpt_oss")))
    for name in SETTINGS
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("architectures")
    return lambda name: str(root / name) if (root / name).exists() else save_tiny_model(name, root / name, tiny_model)


def test_the_manual_lists_exactly_the_architectures_that_are_tested_here():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    listed = {line.split("`")[1] for line in page.partition("## ")[0].splitlines() if line.startswith("| `")}
    assert listed == set(SETTINGS) == {name.removesuffix("_text") for name in SHARED_ARCHITECTURES}


@pytest.mark.parametrize("name", EVERY)
def test_shared_prompts_give_the_gradients_of_plain_rows(name, folder_of, new_learner):
    groups, plain = uneven_groups(model := folder_of(name)), transformers.AutoModelForCausalLM.from_pretrained(model)
    logprobs = [plain_logprobs(plain, group.prompt_ids, s.action_ids) for group in groups for s in group.samples]
    (-torch.cat(logprobs).mean()).backward()
    learner = new_learner(model, SftConfig(**SGD, lr=1.0), gradient_checkpointing=name.startswith("qwen3"))
    num_tokens = take_step(learner, *groups)["learner_tokens"]
    assert num_tokens < sum(len(g.prompt_ids) + sum(len(s.action_ids) for s in g.samples) for g in groups)
    after = tensors_of(exported(learner))
    gradients = {name: parameter.detach() - after[name] for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(
        gradients, {name: each.grad for name, each in plain.named_parameters()}, atol=2e-5, rtol=1e-3
    )


def test_with_slow_decay_changing_one_sample_leaves_another_unchanged(new_learner, tmp_path):
    """Every layer is linear attention, so a leak could only be of its state or through its convolution."""
    model = save_tiny_model("qwen3_5", tmp_path, layer_types=["linear_attention"] * 2)
    learner = new_learner(model, SftConfig(steps=1))
    prompt, kept = tuple(range(5, 45)), sample_of(tuple(range(200, 230)))

    def logprobs(other_prompt, other_reply, own_prompt=prompt):
        groups = Replies(other_prompt, (other_reply,)), Replies(own_prompt, (other_reply, kept))
        return outputs_of(learner, *groups)["logprobs"][-30:]

    first = logprobs((1,) * 30, sample_of((10,) * 20))
    torch.testing.assert_close(logprobs((2,) * 30, sample_of((20,) * 20)), first, atol=1e-6, rtol=0)
    # The state does last: the prompt's first token still matters at the reply's end, far beyond the convolutions.
    assert abs(logprobs((1,) * 30, sample_of((10,) * 20), (4, *prompt[1:]))[-1] - first[-1]) > 1e-3


def train(model, sampler, new_learner, lora, precision="float32"):
    """Takes an SFT step and two of PPO, and returns the gaps that the learner found, and how far the policy moved."""

    def send():
        sampler.load_weights(learner.version, *exported(learner))

    def distance(first, second):
        return (torch.tensor(first) - torch.tensor(second)).abs().mean().item()

    text, gaps, moves = PROMPTS[0].token_ids[:40], [], []
    for objective in (SftConfig(steps=1, lr=1e-2), PpoConfig(steps=2, lr=1e-2, max_logprob_gap=9)):
        learner = new_learner(model, objective, lora=lora, precision=precision)
        before = learner.score(text)
        for _ in range(objective.steps):
            send()
            groups = [
                Replies(p.token_ids, own, tuple((*[0.0] * (len(s.action_ids) - 1), n % 2) for n, s in enumerate(own)))
                for p, own in zip(PROMPTS, sampler.sample(PROMPTS, Sampling(8, 1.0, (0,))), strict=True)
            ]
            metrics = take_step(learner, *groups)
            gaps += [metrics["logprob_gap"]] if objective.kind == "ppo" else []
        send()
        gaps.append(distance(sampler.score(text), learner.score(text)))
        moves.append(distance(learner.score(text), before))
    return max(gaps), min(moves)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("name", EVERY)
def test_it_takes_sft_and_ppo_steps_with_the_transformers_sampler(name, lora, folder_of, new_learner):
    sampler = make_sampler(RolloutConfig(backend="transformers"), ModelSource(folder_of(name), 200, has_weights=False))
    gap, move = train(folder_of(name), sampler, new_learner, lora)
    assert gap < 1e-4 < 0.05 < move


@pytest.fixture
def vllm_sampler(open_vllm):
    with ExitStack() as stack:
        yield lambda source, **settings: stack.enter_context(open_vllm(source, **settings))


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in SETTINGS if not name.startswith("qwen3_5")])
def test_it_takes_sft_and_ppo_steps_with_vllm(name, new_learner, vllm_sampler, tmp_path):
    # vLLM refuses a Qwen2 with a window in only some layers, and takes its heads' width from the model's.
    changes = {"use_sliding_window": False, "hidden_size": 128} if name == "qwen2" else {}
    model = save_tiny_model(name, tmp_path, **changes)
    sampler = vllm_sampler(ModelSource(model, 200, has_weights=False))
    for lora in (None, LORA):
        gap, move = train(model, sampler, new_learner, lora)
        assert gap < 1e-4 < 0.05 < move


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_linear_attention_takes_its_steps_with_vllm_in_bfloat16(name, folder_of, new_learner, vllm_sampler):
    """vLLM's CPU build has these layers in no other precision."""
    sampler = vllm_sampler(ModelSource(folder_of(name), 200, has_weights=False), precision="bfloat16")
    for lora in (None, LORA):
        gap, move = train(folder_of(name), sampler, new_learner, lora, "bfloat16")
        assert gap < min(0.03, move / 5)


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "qwen3_5", "gpt_oss", "mixtral"])
def test_in_bfloat16_vllm_is_given_the_adapter_itself_where_it_can_be(name, folder_of, new_learner, vllm_sampler):
    source = ModelSource(folder_of(name), 200, has_weights=False, lora=LoraConfig(**LORA))
    sampler = vllm_sampler(source, precision="bfloat16")
    assert sampler.takes_adapter == (name != "gpt_oss")
    gap, move = train(folder_of(name), sampler, new_learner, LORA, "bfloat16")
    assert gap < min(0.04, move / 4)


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize("is_saved_by_us", [False, True])
def test_vllm_evaluates_qwen3_5_as_published_and_as_saved(
    is_saved_by_us, folder_of, new_learner, vllm_sampler, tmp_path
):
    learner = new_learner(model := folder_of("qwen3_5"), SftConfig(steps=1))
    learner.save_model(str(tmp_path))
    sampler = vllm_sampler(ModelSource(str(tmp_path) if is_saved_by_us else model, 200), precision="bfloat16")
    assert sampler.score(text := PROMPTS[0].token_ids[:40]) == pytest.approx(learner.score(text), abs=0.1)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
def test_an_adapter_on_the_experts_is_merged_for_the_sampler(name, folder_of, new_learner):
    modules = ["gate_proj", "up_proj", "down_proj", "gate"] if name == "qwen3_moe" else ["w1", "w2", "w3"]
    sampler = make_sampler(RolloutConfig(backend="transformers"), ModelSource(folder_of(name), 200, has_weights=False))
    gap, move = train(folder_of(name), sampler, new_learner, LORA | {"modules": modules})
    assert gap < 1e-4 < 0.01 < move


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "qwen3_5", "gpt_oss", "mixtral"])
def test_a_model_is_saved_shard_by_shard_under_its_published_names(name, folder_of, new_learner, tmp_path, monkeypatch):
    learner = new_learner(model := folder_of(name), SftConfig(steps=1, lr=1e-2), lora=LORA)
    take_step(learner, *uneven_groups(model)[:2])
    gather, files_at_gather = saving.Weight.gather, []
    monkeypatch.setattr(saving, "SHARD_BYTES", 1)
    monkeypatch.setattr(
        saving.Weight, "gather", lambda w, **how: files_at_gather.append(len([*tmp_path.iterdir()])) or gather(w, **how)
    )
    learner.save_model(str(tmp_path))
    monkeypatch.undo()
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(files_at_gather) == set(range(len(set(files.values())))) >= {0, 1, 2, 3}
    published = {key.replace("language_model.", "") for key in load_file(f"{model}/model.safetensors")}
    assert set(files) == {key for key in published if "visual" not in key}
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(dict(saved.named_parameters()), tensors_of(exported(learner)), atol=0, rtol=0)


def test_gpt_oss_trains_from_its_published_mxfp4_weights(new_learner, tiny_model, tmp_path):
    model = Path(save_tiny_model("gpt_oss", tmp_path / "published", tiny_model))
    tensors = load_file(model / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(tensors, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (model / "config.json").write_text(json.dumps(config))
    experts = load_network(str(model), torch.float32).model.layers[0].mlp.experts
    assert set((32 * experts.down_proj).abs().unique().tolist()) == {0, 0.5, 1, 1.5, 2, 3, 4, 6}
    sampler = make_sampler(RolloutConfig(backend="transformers"), ModelSource(str(model), 200, has_weights=False))
    assert train(str(model), sampler, new_learner, None)[0] < 1e-4
    (learner := new_learner(str(model), SftConfig(steps=1))).save_model(str(tmp_path / "saved"))
    assert new_learner(str(tmp_path / "saved"), SftConfig(steps=1)).score((3, 4, 5)) == learner.score((3, 4, 5))
