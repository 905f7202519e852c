"""A feedback model between an agent's turns, and the groups on which one is trained."""

import pytest

from agent_cases import TASK
from repairgym.envs import (
    GREEDY,
    EnvConfig,
    EpisodeRequest,
    FeedbackEnv,
    FeedbackModel,
    Turn,
    in_order,
    repair_env,
    run_episodes,
)
from repairgym.envs.feedback.advice import play_feedback
from repairgym.envs.policy import estimate_tokens
from repairgym.envs.scheduler import run_all
from repairgym.sandbox import ContainerError, LocalGrader, SandboxConfig
from repairgym.tasks import Task
from repairgym.tasks.suites.projects import project_tasks
from support import git_repository, grade


class Replying:
    """A policy whose reply is a function of the request. It keeps its requests."""

    count_tokens = staticmethod(estimate_tokens)
    in_lock_step = True

    def __init__(self, reply):
        self._reply, self.requests = reply, []

    def generate(self, requests):
        self.requests += requests
        return enumerate(Turn(self._reply(request)) for request in requests)


def obedient(request):
    """Makes a wrong edit and tests it, runs whatever the feedback says, and submits."""
    if not request.history:
        return "<shell>echo a = 7 > a.py</shell><test/>"
    return f"<shell>{request.messages[-1]['content'].partition('Feedback: ')[2] or 'true'}</shell><submit/>"


@pytest.fixture(scope="module")
def env():
    with LocalGrader(SandboxConfig(sessions=4)) as sandbox:
        yield repair_env(EnvConfig(agent={})).in_sandbox(sandbox)


def advised(env, task, agent, feedback="Look.", **settings):
    model = FeedbackModel(Replying(lambda _: feedback), FeedbackEnv(EnvConfig(**settings)))
    [(_, episode)] = run_episodes(env, [EpisodeRequest(task)], Replying(agent), adviser=model)
    return episode, [request.messages[-1]["content"] for request in model.policy.requests]


def test_feedback_is_on_the_agents_own_draft_and_reaches_it_without_the_thinking(env):
    episode, [prompt] = advised(env, TASK, obedient, "<think>Secret.</think>echo a = 1 > a.py")
    assert "a = 7" in prompt and "a = 0" not in prompt and "assert" not in prompt
    assert episode.transcript[1]["content"].endswith("was 7\n\nFeedback: echo a = 1 > a.py")
    assert "+a = 1" in episode.attempt.text


@pytest.mark.parametrize("first", ["<view>a.py</view>", "<test/><shell>echo a = 1 > a.py</shell><test/>"])
def test_no_feedback_comes_unless_the_turns_last_test_run_failed(env, first):
    assert advised(env, TASK, lambda request: "<submit/>" if request.history else first)[1] == []


def test_of_a_large_project_the_model_sees_the_code_that_the_failure_points_to(env):
    [task] = project_tasks(1)
    [broken] = task.reference
    _, [prompt] = advised(env, task, lambda each: "<submit/>" if each.history else "<test/>", max_prompt_tokens=80)
    assert task.files[broken] in prompt and prompt.count("def f") < 4
    assert advised(env, task, lambda each: "<submit/>" if each.history else "<test/>", max_prompt_tokens=9)[1] == []


def test_in_a_repository_the_model_sees_new_files_and_no_deleted_ones(env, tmp_path, monkeypatch):
    monkeypatch.setenv("REPAIRGYM_CACHE", str(tmp_path / "cache"))
    where = {"path": str(git_repository(tmp_path / "repository", {"gone.py": "gone = 1\n", "kept.py": "kept = 1\n"}))}
    task = Task(id="t", repository=where, tests={"kind": "command", "command": "false"})
    first = "<shell>rm gone.py; echo fresh = 1 > new.py</shell><test/>"
    _, [prompt] = advised(env, task, lambda request: "<submit/>" if request.history else first)
    assert "fresh = 1" in prompt and "kept = 1" in prompt and "gone" not in prompt


def test_each_feedback_of_a_group_gets_what_the_agent_achieves_from_the_same_draft(env):
    texts = ["echo a = 1 > a.py; echo b = 22 > b.py", "true", "true"]
    model = FeedbackModel(Replying(lambda request: texts[request.seed]), FeedbackEnv(EnvConfig()))
    easy = TASK.model_copy(update={"id": "easy", "description": "Easy."})
    agent = Replying(lambda each: "<submit/>" if "Easy." in each.messages[0]["content"] else obedient(each))
    groups = [[EpisodeRequest(task, seed, 1.0) for seed in range(3)] for task in (TASK, easy)]
    editing = GREEDY.model_copy(update={"edits": 2})
    heard, unheard = in_order(run_all(play_feedback(group, model, env, agent, editing) for group in groups))
    statuses = [[grade(env._sandbox, TASK, e.reply.patch).status for e in each.attempt.edits] for each in heard]
    assert statuses == [["passed"] * 2, ["failed"] * 2, ["failed"] * 2]
    assert [each.attempt.text for each in heard] == texts and heard[0].attempt.task == TASK
    assert ["a = 7" in each.messages[0]["content"] for each in model.policy.requests] == [False] * 3 + [True] * 3
    assert {edit.text for each in unheard for edit in each.attempt.edits} == {""}
    assert sum(not request.history for request in agent.requests) == 2  # The first turn is sampled once for each task.


def test_feedback_is_not_on_a_draft_from_a_start_whose_session_died(env, monkeypatch):
    step, replies = type(env).step, iter(["<shell>echo a = 666 > a.py</shell><test/>", "die"])

    def step_or_die(self, reply):
        if reply == "die":
            raise ContainerError("the container has died")
        return step(self, reply)

    monkeypatch.setattr(type(env), "step", step_or_die)
    agent = Replying(lambda request: next(replies, None) or obedient(request))
    model = FeedbackModel(Replying(lambda _: "true"), FeedbackEnv(EnvConfig()))
    list(run_all([play_feedback([EpisodeRequest(TASK)], model, env, agent, GREEDY)]))
    [prompt] = [request.messages[-1]["content"] for request in model.policy.requests]
    assert "a = 7" in prompt and "666" not in prompt
