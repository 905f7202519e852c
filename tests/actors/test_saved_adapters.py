"""What LoRA learns in bfloat16 survives saving, the next stage, and every way in which a saved model is run.

A pass in bfloat16 is noisier than three small steps, so the weights that each route holds are compared in float32.
"""

import shutil
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from architectures import save_tiny_model
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from repairgym.actors.learner.config import GrpoConfig, LoraConfig, SftConfig
from repairgym.actors.models import load_network
from repairgym.actors.rollout.actor import RolloutActor
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.engines import make_sampler
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.actors.rollout.vllm_adapter import with_merged_ranks
from repairgym.actors.transfer import Route, Weights
from repairgym.rewards.loading.low_rank import merge, read_factors
from repairgym.rewards.models.reward_model import load_language_model
from support import exported, outputs_of, take_step, uneven_groups

TEXT, SFT, HALF = tuple(range(5, 65)), SftConfig(steps=3, lr=3e-5), {"precision": "bfloat16"}
TRANSFORMERS = RolloutConfig(backend="transformers", **HALF)


def in_bfloat16(model, folder):
    shutil.copytree(model, folder)
    AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def train_stages(new_learner, base, root, *loras):
    """Trains a stage for each adapter. The reference is the base with peft's own copy of each, in float32."""
    reference, model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), base
    untrained = logits_of(reference)
    for number, lora in enumerate(loras):
        learner = new_learner(model, SFT, lora=lora, **HALF)
        for _ in range(SFT.steps):
            take_step(learner, *uneven_groups(base)[:2])
        learner.save_model(model := str(root / f"model-{number}"))
        learner.save_adapter(adapter := str(root / f"adapter-{number}"))
        reference = PeftModel.from_pretrained(reference, adapter).merge_and_unload()
    trained = logits_of(reference)

    def error(network):
        """How far the network is from the reference, as a share of what training changed."""
        return ((logits_of(network) - trained).norm() / (untrained - trained).norm()).item()

    return SimpleNamespace(base=base, model=model, learner=learner, error=error)


@torch.no_grad()
def logits_of(network):
    network = deepcopy(network).float().eval()
    network.set_attn_implementation("eager")
    return network(torch.tensor([TEXT])).logits


def policy_of(learner, base):
    """The learner's weights and adapters in a plain float32 model."""
    network = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).requires_grad_(False)
    for weight in learner.weights():
        whole = weight.gather().float()
        network.get_parameter(weight.name).copy_(whole if weight.adapter is None else merge(whole, *weight.factors()))
    return network


def send(learner, sampler, monkeypatch):
    """Updates a sampler as its actor does, with the objects in place of their refs."""
    monkeypatch.setattr("ray.get", lambda value: value)
    actor = vars(sampler).setdefault("actor", SimpleNamespace(sampler=sampler, _frozen_since=None))
    RolloutActor.load_weights(
        actor, Weights(learner.version, learner.frozen_since, list(learner.export_chunks()), learner.export_adapter())
    )


@pytest.fixture(scope="module")
def run(new_learner, tiny_model, tmp_path_factory):
    """Two stages, of which the second adapts fewer layers at another rank."""
    root = tmp_path_factory.mktemp("stages")
    second = {"rank": 6, "modules": ["q_proj", "v_proj", "down_proj"]}
    return train_stages(new_learner, in_bfloat16(tiny_model, root / "base"), root, {}, second)


def test_transformers_loads_the_saved_model_exactly_unless_it_is_told_to_round(run):
    assert run.error(AutoModelForCausalLM.from_pretrained(run.model)) < 0.01
    assert run.error(AutoModelForCausalLM.from_pretrained(run.model, dtype=torch.bfloat16)) > 0.1


@pytest.mark.parametrize("load", [load_network, load_language_model])
def test_in_bfloat16_policies_and_reward_models_keep_their_adapters_apart(run, load):
    network = load(run.model, torch.bfloat16)
    assert {each.dtype for each in network.parameters()} == {torch.bfloat16}
    assert run.error(network) < 0.01


@pytest.mark.parametrize("zero_stage", [0, 3])
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_the_next_stage_starts_from_it_and_saves_it_again(run, new_learner, tmp_path, lora, zero_stage):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    learner = new_learner(run.model, SFT, lora=lora, zero_stage=zero_stage, **HALF)
    learner.save_model(str(tmp_path))
    unset_hf_deepspeed_config()
    assert run.error(policy_of(learner, run.base)) < 0.01
    assert run.error(load_network(str(tmp_path), torch.bfloat16)) < 0.01
    sampler = make_sampler(TRANSFORMERS, ModelSource(run.model, 200))
    assert learner.score(TEXT) == pytest.approx(sampler.score(TEXT), abs=1e-5)


def test_earlier_adapters_are_in_the_reference_and_are_neither_trained_nor_checkpointed(run, new_learner, tmp_path):
    objective, groups = GrpoConfig(steps=1, lr=1e-2, kl_coefficient=0.1), uneven_groups(run.base, version=-1)[:2]
    learner = new_learner(run.model, objective, lora={"rank": 4}, **HALF)
    before = outputs_of(learner, *groups)["logprobs"]
    take_step(learner, *groups)
    after = outputs_of(learner, *groups)
    assert torch.equal(after["reference_logprobs"], before) and not torch.equal(after["logprobs"], before)
    learner.save_checkpoint(str(tmp_path))
    (resumed := new_learner(run.model, objective, lora={"rank": 4}, **HALF)).load_checkpoint(str(tmp_path))
    assert resumed.score(TEXT) == learner.score(TEXT)
    [states] = tmp_path.rglob("*model_states.pt")
    stored = [name for name in torch.load(states, weights_only=False)["module"] if "_proj." in name]
    assert stored and all(".lora_" in name for name in stored)


def test_the_transformers_sampler_holds_the_same_model_in_training_and_afterwards(run, new_learner):
    training = make_sampler(TRANSFORMERS, ModelSource(run.base, 200, has_weights=False))
    training.load_weights(3, *exported(run.learner))
    frozen = make_sampler(TRANSFORMERS, ModelSource(run.model, 200))
    assert max(run.error(training._network), run.error(frozen._network)) < 0.01
    assert frozen.score(TEXT) == training.score(TEXT)
    training.load_weights(0, *exported(new_learner(run.base, SFT, **HALF)))
    assert run.error(training._network) == pytest.approx(1, abs=0.01)


def test_for_a_float32_sampler_the_adapters_are_merged_in_float32(run):
    sampler = make_sampler(RolloutConfig(backend="transformers"), ModelSource(run.base, 200, has_weights=False))
    sampler.load_weights(3, *exported(run.learner))
    assert run.error(sampler._network) < 0.01


@pytest.mark.vllm
@pytest.mark.parametrize("transfer", [None, "ipc"])
def test_for_vllm_in_float32_the_adapters_are_merged_in_float32(run, transfer, open_vllm, monkeypatch):
    from transfer_on_cpu import replace_cuda

    from repairgym.actors.learner import gpu_sender

    monkeypatch.setattr(gpu_sender, "_LEAST_BUFFER_BYTES", 1)
    exact = make_sampler(RolloutConfig(backend="transformers"), ModelSource(run.model, 200)).score(TEXT)
    with open_vllm(ModelSource(run.base, 200, has_weights=False, transfer=transfer)) as sampler:
        if transfer is None:
            sampler.load_weights(3, *exported(run.learner))
        else:
            replace_cuda(monkeypatch.setattr)
            route = Route("ipc", (sampler,), 1, in_float32=True)
            sender = gpu_sender.GpuSender(route, 0, "127.0.0.1", lambda name, each: sampler.transfer(name, *each[0]))
            sender.send(run.learner.policy, run.learner.weights(), merged=True)
            sampler.load_weights(3, None, {})
        assert sampler.score(TEXT) == pytest.approx(exact, abs=2e-5)


def test_the_factors_are_found_where_qlora_has_stored_them(run, tmp_path):
    shutil.copytree(run.model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "lora").rename(tmp_path / "qlora")
    assert run.error(load_network(str(tmp_path), torch.bfloat16)) < 0.01


def test_an_exported_model_is_exact_under_its_name_on_the_hub(run, tmp_path, monkeypatch):
    from repairgym.jobs.store import hub

    commit = "0" * 40

    def download(_, additions, **__):
        """Puts the uploaded files where a download would."""
        for each in additions:
            path = tmp_path / "models--owner--model/snapshots" / commit / each.path_in_repo
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(each.path_or_fileobj, path)
        (tmp_path / "models--owner--model/refs").mkdir()
        (tmp_path / "models--owner--model/refs/main").write_text(commit)

    repository = SimpleNamespace(repo_id="owner/model", private=True)
    api = SimpleNamespace(create_repo=lambda *_, **__: repository, model_info=lambda _: repository)
    monkeypatch.setattr(hub, "HfApi", lambda: SimpleNamespace(**vars(api), create_commit=download))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.export(run.model, "owner/model")
    assert run.error(AutoModelForCausalLM.from_pretrained("owner/model")) < 0.01
    assert run.error(load_network("owner/model", torch.bfloat16)) < 0.01


@pytest.mark.parametrize(
    ("name", "modules"),
    [("mistral", ["embed_tokens", "lm_head", "o_proj"]), ("mixtral", None), ("qwen3_5", None), ("gpt_oss", None)],
)
def test_other_layers_and_architectures_keep_their_adapters_too(name, modules, new_learner, tiny_model, tmp_path):
    base = in_bfloat16(save_tiny_model(name, tmp_path / "float32", tiny_model), tmp_path / "base")
    run = train_stages(new_learner, base, tmp_path, {"modules": modules}, {"modules": ["q_proj"]})
    assert run.error(load_network(run.model, torch.bfloat16)) < 0.01
    sampler = make_sampler(TRANSFORMERS, ModelSource(run.model, 200))
    scores = [torch.tensor(each.score(TEXT)) for each in (new_learner(run.model, SFT, **HALF), sampler)]
    assert (scores[0] - scores[1]).abs().mean() < 0.03


def test_a_later_stage_computes_an_earlier_adapter_on_the_output_head(new_learner, tiny_model, tmp_path):
    base = in_bfloat16(save_tiny_model("mistral", tmp_path / "float32", tiny_model), tmp_path / "base")
    first = new_learner(base, SftConfig(steps=9, lr=0.1), lora={"modules": ["lm_head"]}, **HALF)
    untrained = first.score(TEXT)
    take_step(first, *uneven_groups(base))
    first.save_model(model := str(tmp_path / "model"))
    trained = first.score(TEXT)
    assert trained != pytest.approx(untrained, abs=0.1)
    assert new_learner(model, SFT, **HALF).score(TEXT) == pytest.approx(trained, abs=1e-5)


def test_gpt_2_s_transposed_layers_keep_their_adapters(new_learner, tiny_model, tmp_path):
    config = AutoConfig.for_model("gpt2", vocab_size=320, n_embd=64, n_layer=1, n_head=2)
    shutil.copytree(tiny_model, base := tmp_path / "base")
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(base)
    run = train_stages(new_learner, str(base), tmp_path, {})
    assert run.error(load_network(run.model, torch.bfloat16)) < 0.01


def test_an_adapter_on_the_experts_is_saved_exactly_and_loads_as_it_was_scored(new_learner, tiny_model, tmp_path):
    base = in_bfloat16(save_tiny_model("mixtral", tmp_path / "float32", tiny_model), tmp_path / "base")
    run = train_stages(new_learner, base, tmp_path, {"modules": ["w1", "w2", "w3"]})
    assert run.error(AutoModelForCausalLM.from_pretrained(run.model)) < 0.01
    assert new_learner(run.model, SFT, **HALF).score(TEXT) == pytest.approx(run.learner.score(TEXT), abs=1e-5)


@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_an_adapter_on_tied_embeddings_is_refused(module, new_learner, tiny_model):
    from repairgym.common import InputError

    with pytest.raises(InputError, match="share one weight"):
        new_learner(tiny_model, SFT, lora={"modules": [module]})


@pytest.mark.vllm
def test_vllm_holds_the_same_model_in_training_and_afterwards(run, new_learner, open_vllm, monkeypatch):
    first = str(Path(run.model).with_name("model-0"))
    source = ModelSource(first, 200, has_weights=False, lora=LoraConfig(rank=6), num_stages=1)
    with open_vllm(with_merged_ranks(source), **HALF) as sampler:
        send(run.learner, sampler, monkeypatch)
        scored = sampler.score(TEXT)
    with open_vllm(ModelSource(run.model, 200), **HALF) as sampler:
        assert sampler.score(TEXT) == scored
        sampler.load_weights(0, None, {})
        assert sampler.score(TEXT) != scored


@pytest.mark.vllm
def test_under_full_training_vllm_gets_new_weights_beneath_the_earlier_adapters(
    new_learner, open_vllm, tiny_model, tmp_path, monkeypatch
):
    large, groups = SftConfig(steps=9, lr=1e-2), uneven_groups(tiny_model)
    for number, modules in enumerate([None, ["q_proj"]]):  # The layers then differ in rank.
        learner = new_learner(str(tmp_path / "0") if number else tiny_model, large, lora={"modules": modules}, **HALF)
        take_step(learner, *groups)
        learner.save_model(model := str(tmp_path / str(number)))
    assert {len(right) for _, right in read_factors(model).values()} == {16, 32}
    learner = new_learner(model, large, **HALF)
    with open_vllm(with_merged_ranks(ModelSource(model, 200, has_weights=False)), **HALF) as sampler:
        assert sampler.takes_adapter
        for _ in range(2):
            before = learner.score(TEXT)
            take_step(learner, *groups)
            send(learner, sampler, monkeypatch)
            assert sampler.score(TEXT) == pytest.approx(learner.score(TEXT), abs=0.05)
            assert sampler.score(TEXT) != pytest.approx(before, abs=0.2)


@pytest.mark.vllm
def test_a_model_whose_adapters_vllm_cannot_take_is_not_rounded(new_learner, open_vllm, tiny_model, tmp_path):
    base = in_bfloat16(save_tiny_model("gpt_oss", tmp_path / "float32", tiny_model), tmp_path / "base")
    run = train_stages(new_learner, base, tmp_path, {})
    assert run.error(make_sampler(RolloutConfig(**HALF), ModelSource(run.model, 200))._network) < 0.01
    exact = make_sampler(RolloutConfig(backend="transformers"), ModelSource(run.model, 200)).score(TEXT)
    with open_vllm(ModelSource(run.model, 200), **HALF) as sampler:
        assert sampler.score(TEXT) == pytest.approx(exact, abs=1e-4)
