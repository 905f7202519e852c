"""From sampled ids to the learner's input, through the three workers, without Ray."""

from contextlib import closing

import pytest

from repairgym.actors.episodes.worker import EpisodeWorker, Player, Setup
from repairgym.actors.executor.worker import Executor
from repairgym.actors.group import GroupRequest
from repairgym.actors.rollout.policy import LocalPolicy
from repairgym.actors.scorer.worker import Scorer
from repairgym.common.errors import InfrastructureError, InputError
from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.rewards.registry import CutOffReward, ExecutionReward, FormatReward, FunctionReward
from repairgym.sandbox.config import SandboxConfig
from support import asserts_task, sample_of

ENV = RepairEnv(EnvConfig(reply_format="whole"))
TASK = asserts_task("def f(n):\n    return 0\n", *(f"assert f({n}) == {n}" for n in range(11)))


class Script:
    """A policy whose replies are given."""

    def __init__(self, *replies):
        self.samples = tuple(sample_of(ids, (0.0,) * len(ids), "length" if ids[-1] else "stop") for ids in replies)

    def sample(self, prompts, sampling):
        return [self.samples]


@pytest.fixture(scope="module")
def chat(tiny_model):
    return Chat(tiny_model)


def judged(chat, *replies):
    setup = Setup(Player(LocalPolicy(chat, lambda: Script(*replies), 256, 8), ENV), 1.0)
    with closing(EpisodeWorker(SandboxConfig(slots=1))) as worker:
        [group] = worker.roll_out([GroupRequest(TASK, (0,) * len(replies))], setup)
    with closing(Executor(SandboxConfig(slots=1))) as executor:
        return executor.execute(group)


def test_an_unusual_split_reaches_the_learner_as_the_ids_sampled(chat):
    text = "```\ndef f(n):\n    return n\n```"
    letter_by_letter = (*(token for letter in text for token in chat.encode(letter)), 0)
    assert letter_by_letter != chat.reply_ids(text)
    experience, _, reports = Scorer().score(judged(chat, letter_by_letter), [ExecutionReward()])
    [trajectory] = experience.trajectories
    assert tuple(trajectory.token_ids) == letter_by_letter
    assert trajectory.rewards.decode().tolist() == [*[0.0] * len(text), 1.0]  # The end token carries the reward.
    assert reports[0].completion == text


def test_rewards_are_a_weighted_sum_and_failing_only_the_eleventh_test_is_not_full_marks(chat):
    group = judged(chat, chat.reply_ids("```\ndef f(n):\n    return n % 10\n```"), chat.reply_ids("No idea."))
    experience, summary, reports = Scorer().score(group, [ExecutionReward(weight=2), FormatReward(weight=0.1)])
    assert [each.rewards.sum() for each in experience.trajectories] == pytest.approx([2 * 9 / 10, -0.15])
    assert [figures["reward"] for figures in summary.figures] == pytest.approx([2 * 9 / 10, -0.15])
    assert reports[1].rewards == pytest.approx({"execution": 0.0, "format": -0.15})


def test_only_a_reply_that_reaches_the_token_limit_pays_for_it(chat):
    ended, endless = chat.reply_ids("No idea."), chat.encode("No idea.")
    *_, reports = Scorer().score(judged(chat, ended, endless), [CutOffReward(weight=0.5)])
    assert [sample.rewards for sample in reports] == [{"cut_off": 0}, {"cut_off": -0.5}]


def test_a_broken_sandbox_raises_rather_than_scores(chat):
    group = judged(chat, chat.reply_ids("```\nx = 1\n```"))
    with closing(Executor(SandboxConfig(slots=1))) as executor:
        executor._grader._slots[0].close()
        with pytest.raises(InfrastructureError, match="closed"):
            executor.execute(group)


def test_a_users_function_is_a_reward_and_its_errors_name_their_place(chat):
    group = judged(chat, chat.reply_ids("b"))
    assert Scorer().score(group, [FunctionReward(function="builtins:bool")]).reports[0].rewards == {"function": 1}
    with pytest.raises(InputError, match=r"support.py:\d+: ZeroDivisionError"):
        Scorer().score(group, [FunctionReward(function="support:broken_reward")])
    with pytest.raises(InputError, match="expected a number"):
        Scorer().score(group, [FunctionReward(function="builtins:repr")])
    with pytest.raises(InputError, match="cannot import the reward support:nothing"):
        Scorer().prepare([FunctionReward(function="support:nothing")])
