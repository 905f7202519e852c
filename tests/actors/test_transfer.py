"""Weights from device to device: our sender against vLLM's real sending and receiving engines, on a CPU."""

import gc
import threading
import weakref
from contextlib import closing
from pathlib import Path

import pytest
import ray
from architectures import save_tiny_model
from transfer_on_cpu import replace_cuda

from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.learner.config import LearnerConfig, LoraConfig, SftConfig
from repairgym.actors.rollout.actor import RolloutPool
from repairgym.actors.rollout.batcher import Batcher
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.actors.transfer import Route
from repairgym.actors.weight_sync import WeightSync
from repairgym.cluster.plan import Allocation
from repairgym.envs.prompts.chat import Chat
from support import take_step, uneven_groups, wait_for

pytestmark = pytest.mark.vllm
TEXT, SFT = tuple(range(5, 45)), SftConfig(steps=9, lr=1e-2)


def test_over_ipc_the_weights_arrive_and_the_sender_keeps_none(new_learner, open_vllm, tmp_path, monkeypatch):
    from repairgym.actors.learner import gpu_sender

    learner = new_learner(model := save_tiny_model("mixtral", tmp_path), SFT)
    source, threads = ModelSource(model, 200, has_weights=False, transfer="ipc"), set()
    plain_init, plain_step = Batcher.__init__, Batcher._step

    def init(self, build, begin):
        plain_init(self, lambda: threads.add(threading.get_ident()) or build(), begin)

    monkeypatch.setattr(Batcher, "__init__", init)
    monkeypatch.setattr(Batcher, "_step", lambda self: threads.add(threading.get_ident()) or plain_step(self))
    monkeypatch.setattr(gpu_sender, "_LEAST_BUFFER_BYTES", 1)  # The buffer is then filled many times.
    with open_vllm(source) as sampler:
        replace_cuda(monkeypatch.setattr)
        sender = gpu_sender.GpuSender(
            Route("ipc", (sampler,), 1), 0, "127.0.0.1", lambda method, each: sampler.transfer(method, *each[0])
        )
        for _ in range(2):
            before = learner.score(TEXT)
            take_step(learner, *uneven_groups(model))
            sender.send(learner.policy, learner.weights(), merged=True)
            sampler.load_weights(learner.version, None, {})
            assert sampler.score(TEXT) == pytest.approx(learner.score(TEXT), abs=1e-4)
            assert sampler.score(TEXT) != pytest.approx(before, abs=0.05)
    assert len(threads) == 1, "the engine was built in one thread and stepped in another"
    old_policy = weakref.ref(learner.policy)
    learner.begin(model, SFT, 0)
    gc.collect()
    assert old_policy() is None


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize(
    ("workers", "settings"),
    [(2, {}), (1, {"precision": "bfloat16", "lora": LoraConfig(rank=4)})],
    ids=["full", "adapter"],
)
@pytest.mark.long
def test_over_nccl_every_worker_follows_two_zero_3_ranks(workers, settings, tiny_model):
    config = RolloutConfig(backend="vllm", precision=settings.get("precision", "auto"))
    source = ModelSource(tiny_model, 200, has_weights=False, lora=settings.get("lora"), transfer="nccl")
    arguments = ((Path(tiny_model) / "config.json").read_text(), source, Chat(tiny_model))
    ranks = LearnerConfig(ranks=2, zero_stage=3, deadline_seconds=120, **settings)

    def prepare(actors):
        ray.get([actor.__ray_call__.remote(lambda _: replace_cuda()) for actor in actors])

    def scores():
        ask = lambda host: host._worker.sampler.score(TEXT)  # noqa: E731
        return ray.get([actor.__ray_call__.remote(ask) for actor in pool.living_actors()])

    with (
        closing(LearnerGroup(ranks, Allocation("learner", 2, 0.1, 0, 1))) as learner,
        closing(RolloutPool(config, Allocation("rollout", workers, 0.1, 0, 1), *arguments)) as pool,
    ):
        learner.begin(tiny_model, SFT, 0)
        pool.wait_until_ready()
        prepare([*learner._actors, *pool.living_actors()])
        weights = WeightSync(learner, pool)
        for update in range(3):
            if update == 2 and workers > 1:  # The group is formed anew when a worker has been replaced.
                ray.kill(pool.living_actors()[0])
                wait_for(lambda: len(pool.living_actors()) == workers and pool.num_restarts, 200)
                prepare(pool.living_actors())
            before = learner.ranks.score(TEXT)
            take_step(learner, *uneven_groups(tiny_model))
            assert weights.sync_weights() < (0.02 if settings else 1e-4)
            assert [own != pytest.approx(before, abs=0.1) for own in scores()] == [True] * workers
