"""Loading a model one tensor at a time: under ZeRO-3, and with a share of the experts."""

import pytest
import torch
from architectures import SETTINGS, save_tiny_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations import HfDeepSpeedConfig

from repairgym.actors import sharded_loading
from repairgym.actors.learner.config import LearnerConfig, SftConfig
from repairgym.actors.learner.distributed import deepspeed_settings
from repairgym.actors.models import load_network

MIXTURES = ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "mixtral"]


@pytest.fixture
def under_zero_3(new_learner, monkeypatch):
    """Calling it makes transformers, and so us, shard what is loaded from then on."""
    monkeypatch.setattr(torch.nn.functional, "linear", torch.nn.functional.linear)  # DeepSpeed replaces it.
    kept = []
    settings = deepspeed_settings(LearnerConfig(zero_stage=3), SftConfig(steps=1))
    return lambda: kept.append(HfDeepSpeedConfig(settings))


def whole(network):
    from deepspeed import zero

    with zero.GatheredParameters(list(network.parameters())):
        return {name: each.detach().clone() for name, each in (*network.named_parameters(), *network.named_buffers())}


@pytest.mark.parametrize("name", SETTINGS)
def test_under_zero_3_it_is_the_model_that_transformers_loads(name, under_zero_3, tmp_path):
    plain = AutoModelForCausalLM.from_pretrained(model := save_tiny_model(name, tmp_path))
    under_zero_3()
    network = load_network(model, torch.float32)
    assert all(hasattr(each, "ds_shape") and not each.numel() for each in network.parameters())
    assert list(whole(network)) == list(whole(plain))
    torch.testing.assert_close(whole(network), whole(plain), atol=0, rtol=0)


def test_each_tensor_is_sharded_before_the_next_is_read(under_zero_3, tmp_path, monkeypatch):
    model, read_weights, held = save_tiny_model("qwen3_moe", tmp_path), sharded_loading.read_weights, []

    def watched(network, *arguments, **options):
        for pair in read_weights(network, *arguments, **options):
            held.append(sum(each.numel() for each in network.parameters() if not each.is_meta))
            yield pair

    monkeypatch.setattr(sharded_loading, "read_weights", watched)
    under_zero_3()
    network = load_network(model, torch.float32)
    assert held == [0] * len(list(network.parameters()))


@pytest.mark.parametrize("name", MIXTURES)
def test_a_rank_loads_only_its_share_of_the_experts(name, tmp_path):
    plain = whole(AutoModelForCausalLM.from_pretrained(model := save_tiny_model(name, tmp_path)))
    for index in range(2):
        network = load_network(model, torch.float32, experts=(index, 2))
        expected = {key: each.chunk(2)[index] if ".experts." in key else each for key, each in plain.items()}
        torch.testing.assert_close(whole(network), expected, atol=0, rtol=0)
        for key, parameter in network.named_parameters():
            if ".experts." in key:
                assert parameter.untyped_storage().nbytes() == parameter.nbytes


@pytest.mark.parametrize(("name", "message"), [("mixtral", "4 experts cannot be divided"), ("llama", "no stacked")])
def test_experts_that_cannot_be_divided_are_refused(name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_network(save_tiny_model(name, tmp_path), torch.float32, experts=(0, 3))


def test_a_missing_or_misshapen_tensor_is_named(under_zero_3, tmp_path):
    model, name = save_tiny_model("llama", tmp_path), "model.norm.weight"
    path = tmp_path / "model.safetensors"
    tensors = {key: each.clone() for key, each in load_file(path).items()}
    under_zero_3()
    save_file(tensors | {name: torch.ones(3)}, path)
    with pytest.raises(ValueError, match=f"{name} has the shape"):
        load_network(model, torch.float32)
    save_file({key: each for key, each in tensors.items() if key != name}, path)
    with pytest.raises(ValueError, match=f"lack {name}"):
        load_network(model, torch.float32)


def test_weights_in_torch_s_own_format_load_too(under_zero_3, tmp_path):
    plain = AutoModelForCausalLM.from_pretrained(model := save_tiny_model("llama", tmp_path))
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    under_zero_3()
    torch.testing.assert_close(whole(load_network(model, torch.float32)), whole(plain), atol=0, rtol=0)
