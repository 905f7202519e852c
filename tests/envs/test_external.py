"""Agents with a loop of their own, which reach the policy through an episode's proxy."""

import json
import re
import shutil
import sys
from pathlib import Path

import openai
import pytest
from transformers import AutoTokenizer

from agent_cases import NATIVE, TASK
from repairgym.common import InputError
from repairgym.envs import Chat, EnvConfig, EpisodeRequest, repair_env, run_episodes
from repairgym.envs.agents.tool_calls import ToolCall, write_call
from repairgym.sandbox import LocalGrader, SandboxConfig
from support import Script, grade

GO = {"role": "user", "content": "Go"}
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "line": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "peek", "parameters": PARAMETERS}}]


@pytest.fixture(scope="module")
def sandbox():
    with LocalGrader(SandboxConfig(sessions=2)) as started:
        yield started


@pytest.fixture
def episode_of(sandbox, tiny_model, monkeypatch):
    def play(agent, *replies, model=tiny_model, tool_format="text", max_turns=9, ends=True):
        monkeypatch.setattr(sys.modules[__name__], "chosen", agent, raising=False)
        settings = {"external": agent if isinstance(agent, str) else f"{__name__}:chosen", "tool_format": tool_format}
        config = EnvConfig(agent=settings, max_turns=max_turns, max_prompt_tokens=99999)
        policy = Script(Chat(model, config), *replies, ends=ends).policy
        [(_, episode)] = run_episodes(repair_env(config).in_sandbox(sandbox), [EpisodeRequest(TASK)], policy)
        assert sandbox.num_sessions == 0
        return episode

    return play


def ask(url, *messages, **more):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        reply = client.chat.completions.create(model="any", messages=messages, **more)
        return next(iter(reply)).choices[0].delta if more.get("stream") else reply.choices[0].message


@pytest.mark.parametrize("tool_format", ["text", "hermes", "qwen3_xml"])
def test_the_agents_own_tools_are_shown_and_called_and_empty_content_joins(
    episode_of, tiny_model, tmp_path, tool_format
):
    def agent(session, url):
        [call] = ask(url, GO, tools=TOOLS).tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("peek", {"path": "12", "line": 3})
        echo = {"role": "assistant", "content": None, "tool_calls": [call.model_dump()]}
        result = {"role": "tool", "tool_call_id": call.id, "content": [{"type": "text", "text": "Seen."}]}
        assert ask(url, GO, echo, result, tools=TOOLS, stream=True).content == "Fine."

    model = shutil.copytree(tiny_model, tmp_path / "model")
    AutoTokenizer.from_pretrained(model, chat_template=NATIVE).save_pretrained(model)
    call = write_call(ToolCall("peek", {"path": "12", "line": 3}), tool_format)
    episode = episode_of(agent, call, "Fine.", model=str(model), tool_format=tool_format)
    assert (episode.ending, episode.attempt.tool_uses) == ("done", {"peek": 1, "invalid": 0})
    prompt, observation = (Chat(str(model)).decode(turn.observation_ids).text for turn in episode.turns)
    assert "peek" in prompt and "submit" not in prompt and "Seen." in observation


@pytest.mark.parametrize(("ends", "reason"), [(True, "stop"), (False, "length")])
def test_a_reply_says_why_it_ended_and_counts_the_whole_prompt(episode_of, ends, reason):
    replies = []

    def agent(session, url):
        with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
            for messages in ([GO], [GO, {"role": "assistant", "content": "First."}, GO]):
                replies.append(client.chat.completions.create(model="any", messages=messages))

    first, second = episode_of(agent, "First.", "Second.", ends=ends).turns
    prompt = first.observation_ids + first.action_ids + second.observation_ids
    assert [reply.choices[0].finish_reason for reply in replies] == [reason, reason]
    assert (replies[1].usage.prompt_tokens, replies[1].usage.completion_tokens) == (len(prompt), len(second.action_ids))


def test_a_retry_gets_the_same_reply_so_none_is_sampled_and_never_seen(episode_of):
    def agent(session, url):
        assert [ask(url, GO).content for _ in range(3)] == ["First."] * 3

    assert [turn.text for turn in episode_of(agent, "First.", "Second.").turns] == ["First."]


def test_a_dropped_reply_is_counted_and_a_rewritten_history_ends_the_episode(episode_of):
    def agent(session, url):
        ask(url, GO)
        ask(url, GO, {"role": "user", "content": "That was malformed."})
        ask(url, {"role": "user", "content": "In summary, go."})

    episode = episode_of(agent, "First.", "Second.", "Third.")
    assert (episode.ending, len(episode.turns), episode.attempt.tool_uses["invalid"]) == ("history_rewritten", 2, 2)


def test_only_the_episodes_path_is_served_and_a_bad_request_is_no_turn(episode_of):
    def agent(session, url):
        with pytest.raises(openai.NotFoundError):
            ask(re.sub(r"/[^/]+/v1", "/v1", url), GO)
        with pytest.raises(openai.BadRequestError, match="content"):
            ask(url, {"role": "user", "content": [{"type": "image_url"}]})
        ask(url, GO)
        return False

    episode = episode_of(agent, "First.")
    assert (episode.ending, len(episode.turns)) == ("gave_up", 1)


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (lambda session, url: None, "sent no prompt"),
        (lambda session, url: ask(url, GO) and 1 / 0, r"test_external.py:\d+: ZeroDivisionError"),
    ],
)
def test_a_broken_agent_is_an_error_and_no_reward(episode_of, sandbox, agent, message):
    with pytest.raises(InputError, match=message):
        episode_of(agent, "First.")
    assert sandbox.num_sessions == 0


def test_the_manuals_agent_is_stopped_at_the_limit_with_its_diff(episode_of, tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/agents.md").read_text()
    (tmp_path / "my_agent.py").write_text(re.search(r"```python\n(# my_agent.py.*?)```", manual, re.S)[1])
    monkeypatch.syspath_prepend(tmp_path)
    episode = episode_of("my_agent:solve", "echo a = 1 > a.py", "ls", "ls", max_turns=2)
    assert (episode.ending, "+a = 1" in episode.attempt.text) == ("max_turns", True)


@pytest.mark.slow
def test_unmodified_mini_swe_agent_repairs_through_the_proxy(episode_of, sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("MSWEA_GLOBAL_CONFIG_DIR", str(tmp_path))
    commands = ["echo a = 1 > a.py", "echo b = 22 > b.py", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
    episode = episode_of("repairgym.envs.mini_swe_agent:run", "No call.", *(f"So <bash>{c}</bash>" for c in commands))
    assert (episode.ending, episode.attempt.tool_uses) == ("done", {"bash": 3, "invalid": 1})
    assert {turn for *_, turn in episode.attempt.authors} == {1, 2}
    assert grade(sandbox, TASK, episode.attempt.reply.patch).status == "passed"
