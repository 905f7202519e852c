"""Extending a model's context by YaRN."""

import pytest
import torch
from architectures import save_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from repairgym.actors.chunks import array_of
from repairgym.actors.learner.saving import save_policy
from repairgym.actors.models import extend_context, load_network
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.engines import make_sampler
from repairgym.actors.rollout.sampler import ModelSource
from support import plain_logprobs

ORIGINAL, EXTENDED, TEXT = 64, 200, tuple(range(5, 195))
YARN = {"rope_type": "yarn", "factor": EXTENDED / ORIGINAL, "original_max_position_embeddings": ORIGINAL}


def scores_of(network):
    with torch.no_grad():
        return plain_logprobs(network, TEXT[:1], TEXT[1:]).tolist()


def chunks_of(network):
    return [{name: array_of(each) for name, each in network.named_parameters()}]


@pytest.fixture
def model(tmp_path):
    return save_tiny_model("qwen3", tmp_path / "base", max_position_embeddings=ORIGINAL)


@pytest.fixture
def expected(model):
    """The scores of the model with YaRN written into its configuration, as its publisher would advise."""
    rope = AutoConfig.from_pretrained(model).rope_parameters | YARN
    scores = scores_of(AutoModelForCausalLM.from_pretrained(model, rope_parameters=rope))
    assert scores != pytest.approx(scores_of(AutoModelForCausalLM.from_pretrained(model)), abs=0.1)
    return pytest.approx(scores, abs=1e-4)


def test_the_network_the_sampler_and_the_saved_model_are_extended_once(model, expected, tmp_path):
    network = load_network(model, torch.float32, context_tokens=EXTENDED)
    source = ModelSource(model, EXTENDED, has_weights=False, context_tokens=EXTENDED)
    sampler = make_sampler(RolloutConfig(backend="transformers"), source)
    sampler.load_weights(0, chunks_of(network), {})
    save_policy(network, tmp_path / "saved", is_writer=True)
    again = [load_network(str(tmp_path / "saved"), torch.float32, context_tokens=own) for own in (None, EXTENDED)]
    assert [list(sampler.score(TEXT)), *map(scores_of, [network, *again])] == [expected] * 4


def test_a_context_that_is_long_enough_stays_and_a_second_extension_replaces_the_first(model):
    config = AutoConfig.from_pretrained(model)
    extend_context(config, ORIGINAL)
    assert config == AutoConfig.from_pretrained(model)
    extend_context(config, 128)
    extend_context(config, EXTENDED)
    assert config.rope_parameters.items() >= YARN.items() and config.max_position_embeddings == EXTENDED


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "llama model scales .* by `linear`"),
        ("gpt2", {}, "gpt2 model has no rotary"),
        ("gemma3_text", {}, "gemma3_text model has no rotary embedding common"),
    ],
)
def test_other_kinds_of_position_are_refused_by_name(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        extend_context(AutoConfig.for_model(kind, **settings), 1 << 20)


@pytest.mark.vllm
@pytest.mark.parametrize("route", ["training", "saved"])
def test_vllm_agrees_with_transformers_past_the_original_context(route, model, expected, open_vllm, tmp_path):
    network = load_network(model, torch.float32, context_tokens=EXTENDED)
    save_policy(network, tmp_path / "saved", is_writer=True)
    source = ModelSource(str(tmp_path / "saved"), EXTENDED)
    if route == "training":
        source = ModelSource(model, EXTENDED, has_weights=False, context_tokens=EXTENDED)
    with open_vllm(source) as sampler:
        if route == "training":
            sampler.load_weights(0, chunks_of(network), {})
        assert list(sampler.score(TEXT)) == expected


@pytest.mark.vllm
@pytest.mark.long
@pytest.mark.parametrize(("name", "precision", "gap"), [("gpt_oss", "float32", 1e-4), ("qwen3_5", "bfloat16", 0.03)])
def test_vllm_also_extends_yarn_itself_and_multimodal_angles(name, precision, gap, open_vllm, tmp_path):
    rope = YARN | {"factor": 1.5, "rope_theta": 1e4, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    changes = {"rope_parameters": rope} if name == "gpt_oss" else {}
    model = save_tiny_model(name, tmp_path, max_position_embeddings=96, **changes)
    plain, extended = (scores_of(load_network(model, torch.float32, context_tokens=own)) for own in (None, 400))
    with open_vllm(ModelSource(model, EXTENDED, context_tokens=400), precision=precision) as sampler:
        scores = torch.tensor(sampler.score(TEXT))
    assert (scores - torch.tensor(extended)).abs().mean() < gap < (scores - torch.tensor(plain)).abs().mean()
