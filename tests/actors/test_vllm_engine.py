"""How vLLM's engine is set up: its compile cache, its memory, its sleep and its drafts."""

import itertools
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transfer_on_cpu import replace_cuda

from repairgym.actors.experience import Trajectory
from repairgym.actors.learner.config import GrpoConfig, LoraConfig, SftConfig
from repairgym.actors.models import empty_network
from repairgym.actors.rollout import vllm_sampler
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampling
from repairgym.actors.rollout.vllm_memory import cache_bytes
from repairgym.actors.transfer import Route
from repairgym.actors.weight_sync import choose_transfer
from repairgym.cluster.placement import pack
from repairgym.cluster.plan import Allocation
from repairgym.common import InfrastructureError, InputError
from support import Replies, exported, sample_of, take_step, uneven_groups, wait_for

TEXT, GIB = tuple(range(5, 45)), 1 << 30


def send(learner, sampler):
    sampler.load_weights(learner.version, *exported(learner))


@pytest.mark.parametrize(
    ("rollout", "learner", "expected"),
    [((2, 0.5), (1, 1), None), ((3, 0.4), (2, 1), None), ((1, 0.5), (1, 1), "nccl"), ((2, 0.6), (1, 1), "nccl")],
)
def test_two_engines_on_one_gpu_are_not_given_nccl(rollout, learner, expected):
    sizes = {"rollout": rollout, "learner": learner}
    indices = pack({role: Allocation(role, n, 1, gpus, 1) for role, (n, gpus) in sizes.items()})[1]
    placed = [Allocation(role, n, 1, gpus, 1, bundle_indices=indices[role]) for role, (n, gpus) in sizes.items()]
    assert choose_transfer(RolloutConfig(backend="vllm", gpus=rollout[1]), *placed) == expected


def test_on_a_shared_gpu_the_cache_is_what_the_weights_leave_of_the_share(tiny_model):
    source, skeleton = ModelSource(tiny_model, 200, has_weights=False), empty_network(tiny_model)
    config = RolloutConfig(backend="vllm", gpus=0.5)
    size = cache_bytes(config, source, 0, 80 * GIB)
    assert 36 * GIB < size < 37 * GIB
    in_float32 = cache_bytes(config.model_copy(update={"precision": "float32"}), source, 0, 80 * GIB)
    assert size - in_float32 == 2 * skeleton.num_parameters()
    assert cache_bytes(config, source, 16, 80 * GIB) < size
    assert cache_bytes(config, ModelSource(tiny_model, 200), 0, 80 * GIB) == size
    with pytest.raises(InputError, match=r"no room for a KV cache.*0\.5 is 2\.0 GiB"):
        cache_bytes(config, source, 0, 4 * GIB)


@pytest.mark.vllm
@pytest.mark.parametrize(("gpus", "is_fixed"), [(0.5, True), (1, False)])
def test_only_an_engine_that_shares_its_gpu_is_given_the_size_of_its_cache(gpus, is_fixed, tiny_model, monkeypatch):
    import vllm

    def build(path, **settings):
        raise LookupError(vllm.EngineArgs(path, **settings).kv_cache_memory_bytes)

    monkeypatch.setattr(RolloutConfig, "has_vllm_build", True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Gpu", (), {"total_memory": 80 * GIB}))
    monkeypatch.setattr(vllm, "LLM", build)
    with pytest.raises(LookupError) as built:
        vllm_sampler.VllmSampler(RolloutConfig(gpus=gpus), ModelSource(tiny_model, 200, has_weights=False))
    assert (built.value.args[0] or 0) // GIB == (36 if is_fixed else 0)


def test_drafts_need_vllm():
    with pytest.raises(ValueError, match="only vLLM makes drafts"):
        RolloutConfig(backend="transformers", draft_tokens=3)


@pytest.mark.vllm
def test_engines_for_one_configuration_share_a_key_in_the_compile_cache(open_vllm, tiny_model, tmp_path):
    keys = []
    for name in "ab":
        shutil.copytree(tiny_model, tmp_path / name)
        source = ModelSource(str(tmp_path / name), 200, has_weights=False, lora=LoraConfig())
        with open_vllm(source, precision="bfloat16") as sampler:
            keys.append(sampler._engine.llm_engine.vllm_config.compute_hash())
    assert keys[0] == keys[1]


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("lora", "settings", "level"),
    [(None, {}, 2), (None, {"sleep_level": 1}, 1), (LoraConfig(), {"precision": "bfloat16"}, 1)],
    ids=["full", "level-1", "adapter"],
)
def test_a_sleep_drops_only_weights_that_come_again(lora, settings, level, new_learner, open_vllm, tiny_model):
    learner, levels = new_learner(tiny_model, SftConfig(steps=1), lora=lora), []
    with open_vllm(ModelSource(tiny_model, 200, has_weights=False, lora=lora), **settings) as sampler:
        worker = sampler._engine.llm_engine.model_executor.driver_worker.worker

        def sleep(level):
            """A CPU's worker ignores a sleep, so this loses the weights where a GPU's would."""
            levels.append(level)
            for parameter in worker.get_model().parameters() if level == 2 else ():
                parameter.data.fill_(torch.nan)

        worker.sleep = sleep
        send(learner, sampler)
        before = sampler.score(TEXT)
        sampler.sleep()
        assert levels == [level]
        if level == 2:
            with pytest.raises(InfrastructureError, match="before it had been sent new weights"):
                sampler.score(TEXT)
            send(learner, sampler)
        assert sampler.score(TEXT) == before


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("lora", "precision", "max_gap"),
    [(None, "float32", 1e-3), (LoraConfig(), "float32", 1e-3), (LoraConfig(), "bfloat16", 0.01)],
    ids=["full", "merged", "adapter"],
)
def test_with_drafts_the_samples_are_still_the_policy_s(
    lora, precision, max_gap, new_learner, open_vllm, tiny_model, tmp_path, monkeypatch
):
    from vllm.platforms import current_platform
    from vllm.v1.core.sched.scheduler import Scheduler

    counts, plain_stats = [], Scheduler.make_spec_decoding_stats

    def count(self, stats, num_draft_tokens, num_accepted_tokens, *others, **named):
        counts.append((num_draft_tokens, num_accepted_tokens))
        return plain_stats(self, stats, num_draft_tokens, num_accepted_tokens, *others, **named)

    monkeypatch.setattr(Scheduler, "make_spec_decoding_stats", count)
    # The model learns to repeat a cycle, but not perfectly. The stop token is in it, and so in drafts.
    cycle, stop, temperature = tuple(range(20, 32)), 30, 0.7
    prompts = [Prompt(cycle * 25, tuple(range(16))), Prompt(cycle * 25 + cycle[:2], tuple(range(16, 32)))]
    teacher = new_learner(tiny_model, SftConfig(steps=99, lr=3e-3))
    while sum(teacher.score(cycle * 2)) / 23 < -0.8:
        take_step(teacher, Replies(cycle, (sample_of(cycle * 2),)))
    teacher.save_model(model := str(tmp_path))
    objective = GrpoConfig(steps=9, lr=3e-4, temperature=temperature)
    learner = new_learner(model, objective, lora=lora, precision=precision)
    source = ModelSource(model, 400, has_weights=False, lora=lora)
    with open_vllm(source, draft_tokens=4, precision=precision) as sampler:
        # Each engine would register the CPU's kernels anew, by a scan of all modules that fails once numba is loaded.
        current_platform.register_triton_kernel_overrides = lambda: None
        assert sampler.takes_adapter == (precision == "bfloat16")
        for _ in range(3):
            counts.clear()
            send(learner, sampler)
            sampled = sampler.sample(prompts, Sampling(16, temperature, (stop,)))
            proposed, accepted = map(sum, zip(*counts, strict=True))
            assert 30 < accepted < proposed
            replies = [sample.action_ids for own in sampled for sample in own]
            assert not any(stop in ids[:-1] for ids in replies)
            assert all(ids[-1] == stop or len(ids) == 16 for ids in replies)
            assert sum(ids[-1] == stop for ids in replies) > 8
            groups = [
                Replies(p.token_ids, own, tuple((*[0.0] * (len(s.action_ids) - 1), n % 2) for n, s in enumerate(own)))
                for p, own in zip(prompts, sampled, strict=True)
            ]
            assert take_step(learner, *groups)["logprob_gap"] < max_gap
        # The cycle's second token is always a draft, and must come as often as the policy would choose it.
        send(learner, sampler)
        [samples] = sampler.sample([Prompt(cycle * 3, tuple(range(400)))], Sampling(3, temperature, ()))
        on_cycle = [sample for sample in samples if sample.action_ids[0] == cycle[0]]
        followed = [sample for sample in on_cycle if sample.action_ids[1] == cycle[1]]
        assert len(followed) / len(on_cycle) == pytest.approx(math.exp(followed[0].logprobs[1]), abs=0.05)


@pytest.mark.vllm
def test_the_engine_starts_without_progress_bars(tiny_model, monkeypatch, capfd):
    import vllm
    from tqdm import tqdm

    def build(path, **settings):
        raise LookupError(list(tqdm(range(3), desc="Capturing CUDA graphs")))

    monkeypatch.setattr(vllm, "LLM", build)
    with pytest.raises(LookupError):
        vllm_sampler.VllmSampler(RolloutConfig(), ModelSource(tiny_model, 200, has_weights=False))
    assert "Capturing" not in capfd.readouterr().err


@pytest.mark.vllm
@pytest.mark.parametrize("way", ["object_store", "adapter", "ipc"])
def test_weights_change_in_mid_reply_and_each_token_agrees_with_its_own_version(
    way, new_learner, open_vllm, tiny_model, tmp_path, monkeypatch
):
    from repairgym.actors.learner.gpu_sender import GpuSender

    lora, precision, max_gap = (LoraConfig(), "bfloat16", 0.02) if way == "adapter" else (None, "float32", 1e-4)
    learner = new_learner(tiny_model, SftConfig(steps=9, lr=3e-2), lora=lora, precision=precision)
    source = ModelSource(tiny_model, 200, has_weights=False, lora=lora, transfer="ipc" if way == "ipc" else None)
    prompts, steps = [Prompt(TEXT, (1, 2)), Prompt(TEXT[:9], (3,))], itertools.count(1)
    with open_vllm(source, precision=precision) as sampler, ThreadPoolExecutor() as threads:
        batcher, at_a_stop = sampler._batcher, threading.Semaphore(0)
        assert sampler.takes_adapter == (way == "adapter")
        if way == "ipc":
            replace_cuda(monkeypatch.setattr)
            route = Route("ipc", (sampler,), 1)
            sender = GpuSender(route, 0, "127.0.0.1", lambda method, each: sampler.transfer(method, *each[0]))

        def update():
            learner.save_checkpoint(str(tmp_path / str(learner.version)))
            if way == "ipc":
                sender.send(learner.policy, learner.weights(), merged=True)
                sampler.load_weights(learner.version, None, {})
            else:
                with sampler.paused():
                    send(learner, sampler)

        def step_and_twice_wait_for_weights(plain_step=batcher._step):
            plain_step()
            if next(steps) in (12, 24):
                at_a_stop.release()
                wait_for(lambda: not batcher._inbox.empty(), 300)

        update()
        batcher._step = step_and_twice_wait_for_weights
        sampled = threads.submit(sampler.sample, prompts, Sampling(40, 1.0, ()))
        for _ in range(2):
            assert at_a_stop.acquire(timeout=300)
            take_step(learner, *uneven_groups(tiny_model))
            update()
        groups = sampled.result()
    for version in range(3):
        learner.load_checkpoint(str(tmp_path / str(version)))
        for prompt, sample in ((prompt, each) for prompt, own in zip(prompts, groups, strict=True) for each in own):
            versions = torch.tensor(Trajectory.of([sample]).policy_versions.decode())
            assert len(versions) == 40 and versions.unique_consecutive().tolist() == [0, 1, 2]
            expected = torch.tensor(learner.score(prompt.token_ids + sample.action_ids)[-40:])
            gaps = (expected - torch.tensor(sample.logprobs)).abs()
            assert gaps[versions == version].mean() < max_gap and gaps[versions != version].mean() > 0.1
