"""The rollout and executor pools, on Ray."""

import os
import signal
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest
import ray
import torch
from architectures import save_tiny_model

from repairgym.actors.episodes.worker import Player, Setup, play_group
from repairgym.actors.executor.actor import ExecutorPool
from repairgym.actors.executor.config import ExecutorConfig
from repairgym.actors.executor.worker import Executor
from repairgym.actors.experience import Experience, Trajectory
from repairgym.actors.group import GroupRequest
from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.learner.config import LearnerConfig, SftConfig
from repairgym.actors.rollout.actor import RemotePolicy, RolloutPool
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.actors.weight_sync import WeightSync
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call
from repairgym.common.errors import InfrastructureError
from repairgym.envs.config import EnvConfig
from repairgym.envs.episodes import sample_seeds
from repairgym.envs.policy import GenerationRequest
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.envs.scheduler import run_all
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.verdict import Submission
from support import asserts_task, outputs_of, take_step, uneven_groups, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]
SHORT = EnvConfig(max_reply_tokens=8)


@contextmanager
def synced_pool(model, workers):
    config, model_config = RolloutConfig(backend="transformers"), (Path(model) / "config.json").read_text()
    arguments = (model_config, ModelSource(model, 512, has_weights=False), Chat(model, SHORT))
    with (
        closing(LearnerGroup(LearnerConfig(), Allocation("learner", 1, 0.1, 0, 1))) as learner,
        closing(RolloutPool(config, Allocation("rollout", workers, 0.1, 0, 1), *arguments)) as pool,
    ):
        learner.begin(model, SftConfig(steps=9, lr=1e-2), 0)
        pool.wait_until_ready()
        (weights := WeightSync(learner, pool)).sync_weights()
        yield learner, pool, weights


def test_every_worker_gets_the_weights_and_so_does_one_that_restarts(tiny_model):
    with synced_pool(tiny_model, 2) as (learner, pool, weights):
        take_step(learner, *uneven_groups(tiny_model))
        weights.sync_weights()
        task, env = asserts_task("x = 1"), RepairEnv(SHORT)

        def sample_on_each_worker():
            replies = []
            with pool.borrow() as first, pool.borrow() as second:
                assert first is not second
            for position, worker in enumerate((first, second)):
                request = GroupRequest(task, sample_seeds("run", 0, position, task, 2))
                setup = Setup(Player(RemotePolicy(worker, True), env), 1.0)
                [(_, group)] = run_all([play_group(request, setup)])
                sampled = torch.tensor([logprob for each in group.episodes for logprob in each.turns[0].logprobs])
                trajectories = [Trajectory.of(each.turns) for each in group.episodes]
                learned = outputs_of(learner, Experience.of(group.episodes[0].prompt_ids, trajectories))["logprobs"]
                assert (learned - sampled).abs().mean() < 1e-4
                replies += [each.turns[0].action_ids for each in group.episodes]
            return replies

        assert pool.busy_seconds == 0
        assert len(set(sample_on_each_worker())) == 4
        assert 0 < pool.busy_seconds == pool.busy_seconds
        ray.kill(pool.living_actors()[0])
        wait_for(lambda: pool.living_actors() and pool.num_restarts)
        pool.wait_until_ready()
        assert len(set(sample_on_each_worker())) == 4


def test_a_killed_executor_gives_a_retry_and_leaves_no_sandbox():
    with closing(ExecutorPool(ExecutorConfig(slots=1), Allocation("executor", 1, 0.1, 0, 1))) as pool:
        pool.wait_until_ready()
        actor = psutil.Process(ray.get(pool.living_actors()[0].__ray_call__.remote(lambda _: os.getpid())))
        num_idle = len(actor.children(recursive=True))
        result = pool.submit(Call(Executor.grade, [Submission(asserts_task("import time", "time.sleep(2)"), Patch())]))
        wait_for(lambda: len(actor.children(recursive=True)) > num_idle)
        sandbox = actor.children(recursive=True)
        actor.send_signal(signal.SIGKILL)
        assert ray.get(result.result(60))[0].status == "passed"
        assert pool.num_restarts == 1
        assert not [process for process in sandbox if process.is_running() and process.status() != "zombie"]


@pytest.mark.service
def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny_model, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2500k", "none", tmp_path], check=True)  # One fits, not two.
    try:
        with closing(LearnerGroup(LearnerConfig(), Allocation("learner", 1, 0.1, 0, 1))) as learner:
            folder, groups = RunFolder(tmp_path), uneven_groups(tiny_model)
            learner.begin(tiny_model, SftConfig(steps=9, lr=1e-2), 0)
            take_step(learner, *groups)
            saved = outputs_of(learner, *groups)
            with folder.new_checkpoint("sft", 1, {"step": 1}) as place:
                learner.ranks.save_checkpoint(place)
            take_step(learner, *groups)
            with (
                pytest.raises(InfrastructureError, match="0 MB are free"),
                folder.new_checkpoint("sft", 2, {"step": 2}) as place,
            ):
                learner.ranks.save_checkpoint(place)
            [kept] = (tmp_path / "stages/sft/checkpoints").iterdir()
            assert folder.checkpoint("sft") == (kept, {"step": 1})
            learner.ranks.load_checkpoint(str(kept))
            torch.testing.assert_close(outputs_of(learner, *groups), saved)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_worker_that_starts_while_the_learner_holds_another_model_is_not_sent_it(tiny_model, tmp_path):
    other = save_tiny_model("llama", tmp_path)  # Its shapes differ, as a reward model's may.
    with synced_pool(tiny_model, 1) as (learner, pool, weights):
        weights.detach()
        learner.begin(other, SftConfig(steps=1), 0)
        ray.kill(pool.living_actors()[0])
        wait_for(lambda: pool.living_actors() and pool.num_restarts, 120)
        pool.wait_until_ready()
        with pytest.raises(InfrastructureError, match="before it had the policy's weights"):
            request = GenerationRequest([{"role": "user", "content": "?"}], 0, 0)
            ray.get(pool.living_actors()[0].call.remote("take_turns", None, [request]))
        learner.begin(tiny_model, SftConfig(steps=1), 0)
        assert weights.sync_weights() < 1e-4

        # Every update is verified, so a worker that misses one is found out without any sample.
        learner.begin(tiny_model, SftConfig(steps=9, lr=0.1), 0)
        take_step(learner, *uneven_groups(tiny_model))
        [actor] = pool.living_actors()
        ray.get(actor.__ray_call__.remote(lambda host: setattr(host._worker.sampler, "load_weights", lambda *_: None)))
        with pytest.raises(InfrastructureError, match="after an update of the weights, a sampler differs"):
            ray.get(actor.call.remote("load_weights", None, *weights.catch_up().arguments))
