"""Both samplers, against the real learner."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from repairgym.actors.chunks import array_of
from repairgym.actors.learner.config import SftConfig
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.engines import make_sampler
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampling
from repairgym.common.errors import InfrastructureError
from support import Replies, exported, outputs_of, plain_logprobs, take_step, uneven_groups, wait_for

LONG = Prompt(tuple(range(2, 302)), (1, 2, 3, 4))
SHORT = Prompt((2, 3, 9), (5, 6))  # It begins as the long one does.
STOPS = tuple(range(0, 320, 9))


@pytest.fixture(scope="module")
def model_source(tiny_model):
    return ModelSource(tiny_model, 400, has_weights=False)


@pytest.fixture
def sampler(engine, network):
    engine.load_weights(0, [chunk_of(dict(network.named_parameters()))], {})
    return engine


@pytest.fixture(scope="module")
def network(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)


def chunk_of(tensors):
    return {name: array_of(tensor) for name, tensor in tensors.items()}


def gap(network, prompts, groups, temperature=1.0):
    gaps = [
        plain_logprobs(network, prompt.token_ids, sample.action_ids, temperature) - torch.tensor(sample.logprobs)
        for prompt, samples in zip(prompts, groups, strict=True)
        for sample in samples
    ]
    return torch.cat(gaps).abs().mean().item()


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.3])
def test_log_probabilities_include_the_temperature(sampler, network, temperature):
    groups = sampler.sample([LONG, SHORT], Sampling(12, temperature, STOPS))
    assert gap(network, [LONG, SHORT], groups, temperature) < 1e-4


def test_a_sample_ends_with_its_stop_token_or_says_that_it_was_cut_off(sampler):
    [samples] = sampler.sample([Prompt((7, 8), tuple(range(24)))], Sampling(6, 1.0, STOPS))
    assert {sample.stop_reason for sample in samples} == {"stop", "length"}
    for sample in samples:
        assert not set(sample.action_ids[:-1]) & set(STOPS)
        assert (sample.action_ids[-1] in STOPS) == (sample.stop_reason == "stop")
        assert sample.stop_reason == "stop" or len(sample.action_ids) == 6


def test_a_sample_depends_on_its_seed_and_not_on_the_batch(sampler):
    sampling = Sampling(10, 1.0, (0,))
    together, [alone] = sampler.sample([LONG, SHORT], sampling), sampler.sample([SHORT], sampling)
    assert [sample.action_ids for sample in together[1]] == [sample.action_ids for sample in alone]
    assert len({sample.action_ids for samples in together for sample in samples}) == 6


def test_a_prompt_that_is_computed_in_two_passes_has_the_same_sample(sampler):
    """vLLM splits a prompt where a pass reaches 4,096 tokens."""
    prompts, sampling = [Prompt((n, *LONG.token_ids), (n,)) for n in range(16)], Sampling(4, 1.0, (0,))
    together = [sample.action_ids for [sample] in sampler.sample(prompts, sampling)]
    assert together == [sampler.sample([prompt], sampling)[0][0].action_ids for prompt in prompts]


def test_tokens_are_drawn_from_the_distribution(sampler, network):
    probabilities = (network(torch.tensor([SHORT.token_ids])).logits[0, -1] / 0.3).softmax(-1)
    [samples] = sampler.sample([Prompt(SHORT.token_ids, tuple(range(600)))], Sampling(1, 0.3, (0,)))
    counts = torch.bincount(torch.tensor([sample.action_ids[0] for sample in samples]), minlength=len(probabilities))
    assert (counts / 600 - probabilities).cumsum(0).abs().max() < 0.07


def test_greedy_sampling_is_that_of_transformers(sampler, network):
    expected = network.generate(torch.tensor([SHORT.token_ids]), max_new_tokens=8, do_sample=False)[0, 3:]
    assert sampler.sample([LONG, SHORT], Sampling(8, 0, (0,)))[1][0].action_ids == tuple(expected.tolist())


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
def test_changed_weights_reach_a_sampler_whose_prefix_cache_is_warm(sampler, network, new_learner, tiny_model, lora):
    sampling = Sampling(12, 1.0, (0,))
    sampler.sample([LONG], sampling)
    learner = new_learner(tiny_model, SftConfig(steps=9, lr=1e-2), lora=lora)
    take_step(learner, *uneven_groups(tiny_model))
    sampler.load_weights(learner.version, *exported(learner))
    [samples] = sampler.sample([LONG], sampling)
    sampled = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    assert (outputs_of(learner, Replies(LONG.token_ids, samples))["logprobs"] - sampled).abs().mean() < 1e-4
    assert gap(network, [LONG], [samples]) > 0.05
    assert {version for sample in samples for version in sample.versions} == {1}


def test_unknown_missing_and_misshapen_tensors_raise(sampler, network):
    good = dict(network.named_parameters())
    name = "model.norm.weight"
    for bad, message in [
        (good | {"model.lora_A.weight": torch.ones(1)}, "no tensor model.lora_A.weight"),
        (good | {name: torch.ones(3)}, f"no tensor {name} of shape"),
        ({key: tensor for key, tensor in good.items() if key != name}, f"lack {name}"),
    ]:
        with pytest.raises(InfrastructureError, match=message):
            sampler.load_weights(5, [chunk_of(bad)], {})
    with pytest.raises(InfrastructureError, match="the adapter changes elsewhere"):
        sampler.load_weights(5, [chunk_of(good)], {"elsewhere": ()})
    assert sampler.version == 0


def test_top_p_samples_the_smallest_set_of_tokens_that_holds_that_share(sampler, network):
    ranked, tokens = (network(torch.tensor([SHORT.token_ids])).logits[0, -1] / 0.2).softmax(-1).sort(descending=True)
    top_p = (ranked[:2].sum() + ranked[2] / 2).item()
    [samples] = sampler.sample([Prompt(SHORT.token_ids, tuple(range(200)))], Sampling(1, 0.2, STOPS, top_p))
    assert {sample.action_ids[0] for sample in samples} == set(tokens[:3].tolist())


@pytest.mark.parametrize(("kind", "window"), [("llama", None), ("qwen2", None), ("qwen3", None), ("mistral", 8)])
def test_long_replies_that_end_at_all_lengths_have_plain_log_probabilities(kind, window, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(
        kind, vocab_size=320, num_hidden_layers=2, head_dim=16, sliding_window=window, **sizes
    )
    torch.manual_seed(0)
    (network := AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    prompts = [LONG, Prompt((5,), tuple(range(20))), *(Prompt((2, 3, n), (n,)) for n in range(4))]
    sampler = make_sampler(RolloutConfig(backend="transformers"), ModelSource(str(tmp_path), 400))
    groups = sampler.sample(prompts, Sampling(60, 0.5, STOPS[:8]))
    assert len({len(sample.action_ids) for samples in groups for sample in samples}) > 10
    assert gap(network, prompts, groups, 0.5) < 1e-5


def test_a_sampler_wakes_when_it_is_sent_weights(sampler, network):
    sampler.sleep()
    sampler.load_weights(0, [chunk_of(dict(network.named_parameters()))], {})
    assert gap(network, [SHORT], sampler.sample([SHORT], Sampling(4, 1.0, (0,)))) < 1e-4


@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
def test_vllm_answers_a_short_call_in_the_midst_of_a_long_one(sampler, network):
    with ThreadPoolExecutor() as threads:
        long = threads.submit(sampler.sample, [SHORT], Sampling(390, 1.0, ()))
        wait_for(lambda: sampler._batcher._running)
        short = sampler.sample([LONG], Sampling(2, 1.0, (0,)))
        assert not long.done()
        assert gap(network, [SHORT, LONG], [*long.result(), *short]) < 1e-4
    assert {len(sample.action_ids) for sample in long.result()[0]} == {390}


@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
def test_a_reply_that_vllm_aborts_is_no_answer(sampler):
    from vllm.v1.engine import FinishReason

    core = sampler._engine.llm_engine.engine_core
    get_output = core.get_output

    def aborted():
        outputs = get_output()
        for output in outputs.outputs:
            output.finish_reason = output.finish_reason and FinishReason.ABORT
        return outputs

    with pytest.MonkeyPatch.context() as patches, pytest.raises(InfrastructureError, match="'abort'"):
        patches.setattr(core, "get_output", aborted)
        sampler.sample([SHORT], Sampling(2, 1.0, ()))
