"""Who waits for whom: episodes, the calls of one worker, and the turns that share a batch."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from agent_cases import TASK
from repairgym.actors import GroupRequest
from repairgym.actors.episodes.worker import EpisodeWorker, Player, Setup
from repairgym.actors.rollout.worker import RolloutWorker
from repairgym.common import InputError
from repairgym.envs import EnvConfig, EpisodeRequest, GenerationRequest, RepairEnv, Turn, repair_env, run_episodes
from repairgym.sandbox import SandboxConfig
from support import wait_for

SECONDS = 300


class Recording:
    """A policy that keeps the seeds of each batch, and calls `watch` before it answers."""

    def __init__(self, in_lock_step, watch=lambda: None):
        self.in_lock_step, self._watch, self.batches = in_lock_step, watch, []

    def count_tokens(self, messages, history=()):
        return 0

    def generate(self, requests):
        self.batches.append([request.seed % 1_000_003 for request in requests])
        self._watch()
        return enumerate(Turn(f"<view>a.py</view> {request.seed}") for request in requests)


def stepping(on_step):
    """A user's environment of three turns, which calls `on_step` with the episode's seed in each."""

    class Stepping(RepairEnv):
        def reset(self, task, seed):
            self.seed = seed
            return super().reset(task, seed)

        def step(self, reply):
            on_step(self.seed)
            return [{"role": "user", "content": "Again"}]

    return Stepping(EnvConfig(entry_point="mine:Stepping", max_turns=3))


def test_the_others_finish_while_one_episode_waits_for_its_first_tool():
    gate = threading.Event()
    env = stepping(lambda seed: seed or gate.wait(SECONDS))
    episodes = run_episodes(env, [EpisodeRequest(TASK, seed) for seed in range(6)], Recording(False))
    assert {next(episodes)[0] for _ in range(5)} == {1, 2, 3, 4, 5}
    gate.set()
    assert [(index, len(episode.turns)) for index, episode in episodes] == [(0, 3)]


def test_in_lock_step_the_batches_are_the_same_whichever_tool_ends_first():
    ended = []

    def end_in_reverse(seed):
        wait_for(lambda: len(ended) % 4 == 3 - seed, SECONDS)
        ended.append(seed)

    requests, policy = [EpisodeRequest(TASK, seed) for seed in range(4)], Recording(True)
    assert len(list(run_episodes(stepping(end_in_reverse), requests, policy))) == 4
    assert (ended, policy.batches) == ([3, 2, 1, 0] * 3, [[0, 1, 2, 3]] * 3)


@pytest.mark.parametrize("in_lock_step", [True, False])
def test_three_calls_together_keep_within_the_workers_sessions(in_lock_step):
    counts = []

    def count_once_all_calls_wait():
        wait_for(lambda: counts or len(worker._slots._waiting) == (2 if in_lock_step else 7), SECONDS)
        wait_for(lambda: counts or worker._sandbox.num_sessions >= 2, SECONDS)
        counts.append(worker._sandbox.num_sessions)

    env = repair_env(EnvConfig(agent={"tools": ["view"]}, max_turns=2))
    setup = Setup(Player(Recording(in_lock_step, count_once_all_calls_wait), env))
    with closing(EpisodeWorker(SandboxConfig(sessions=2))) as worker, ThreadPoolExecutor(3) as threads:
        calls = [threads.submit(worker.roll_out, [GroupRequest(TASK, (1, 2, 3))], setup) for _ in range(3)]
        assert [len(call.result()[0].episodes) for call in calls] == [3, 3, 3]
    assert max(counts) == 2


def test_a_call_that_fails_gives_back_its_sessions():
    def refuse():
        raise InputError("no such model")

    env, requests = repair_env(EnvConfig(agent={"tools": ["view"]}, max_turns=1)), [GroupRequest(TASK, (1, 2, 3))]
    with closing(EpisodeWorker(SandboxConfig(sessions=2))) as worker:
        with pytest.raises(InputError, match="no such model"):
            worker.roll_out(requests, Setup(Player(Recording(False, refuse), env)))
        assert (worker._sandbox.num_sessions, worker._slots._num_free) == (0, 2)


def closing_badly(closed, first_prompt):
    """A user's environment that notes the seed of each episode that it closes, and then fails."""

    class Untidy(RepairEnv):
        def reset(self, task, seed):
            self.seed = seed
            return first_prompt()

        def close(self):
            closed.append(self.seed)
            raise OSError("cannot clean up")

    return Untidy(EnvConfig(entry_point="mine:Untidy"))


@pytest.mark.parametrize(("first_prompt", "cause"), [(lambda: 1 / 0, "ZeroDivisionError"), (str, "expected a list")])
def test_an_environment_whose_reset_fails_is_closed_and_that_failure_is_named(first_prompt, cause):
    closed = []
    with pytest.raises(InputError, match=cause):
        list(run_episodes(closing_badly(closed, first_prompt), [EpisodeRequest(TASK, 7)], Recording(True)))
    assert closed == [7]


def test_after_an_error_every_episode_is_closed_though_one_fails_to():
    closed = []
    env = closing_badly(closed, lambda: [{"role": "user", "content": "Go"}])
    with pytest.raises(InputError, match="cannot clean up"):
        list(run_episodes(env, [EpisodeRequest(TASK, seed) for seed in range(4)], Recording(True, lambda: 1 / 0)))
    assert sorted(closed) == [0, 1, 2, 3]


def test_turns_that_wait_for_a_busy_model_share_its_next_batch():
    gate, env = threading.Event(), EnvConfig()
    policy = Recording(True, lambda: gate.wait(SECONDS))
    worker, calls = RolloutWorker(policy, env, batch_samples=3), []
    with ThreadPoolExecutor(5) as threads:
        for seed in range(5):
            calls.append(threads.submit(worker.take_turns, [GenerationRequest([], 0, seed)]))
            wait_for(lambda: policy.batches and len(worker._waiting) == len(calls) - 1, SECONDS)
        gate.set()
        assert [call.result()[0].text.split()[-1] for call in calls] == list("01234")
    assert policy.batches == [[0], [1, 2, 3], [4]]
