"""The episode loop, with the custom environment of the manual."""

import re
import sys
from pathlib import Path

import pytest

import repairgym
from repairgym.actors.experience import Trajectory
from repairgym.common.errors import InputError
from repairgym.envs.config import EnvConfig
from repairgym.envs.episodes import EpisodeRequest, run_episodes
from repairgym.envs.policy import in_order
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import repair_env
from repairgym.jobs.evaluation.run import EvalConfig, collect_episodes
from repairgym.jobs.store.run_folder import trained_env
from support import Script, asserts_task

EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/environments.md").read_text(), re.S)[1]
OTHERS = """
closed = []
class Broken(Retry):
    def step(self, reply):
        return 1 / 0
    def close(self):
        closed.append(self.task.id)
class Wordy(Retry):
    def step(self, reply):
        return "again"
"""
TASK = asserts_task("x = 1\n", "assert x == 2")
GOOD, BAD = "```\nx = 2\n```", "```\nx = (\n```"
CHATML = (
    "{% for m in messages %}<|reply|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{{ '<|reply|>assistant\n' if add_generation_prompt }}"
)


@pytest.fixture(autouse=True)
def example(tmp_path, monkeypatch):
    (tmp_path / "retry.py").write_text(EXAMPLE + OTHERS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("retry", None)


@pytest.fixture(scope="module")
def chat(tiny_model):
    return Chat(tiny_model, EnvConfig(chat_template_kwargs={"chat_template": CHATML}))


def config(name="Retry", **settings):
    return EnvConfig(entry_point=f"retry:{name}", reply_format="whole", **settings)


def play(script, name="Retry", **settings):
    return in_order(run_episodes(repair_env(config(name, **settings)), [EpisodeRequest(TASK)], script.policy))[0]


@pytest.mark.parametrize("ends", [True, False])
def test_later_turns_continue_the_very_tokens_that_were_sampled(chat, ends):
    episode = play(script := Script(chat, BAD, "No.", GOOD, ends=ends))
    assert (episode.ending, episode.attempt.text, len(episode.turns)) == ("done", GOOD, 3)
    trajectory = Trajectory.of(episode.turns, [1.0])
    tokens = (*episode.prompt_ids, *trajectory.token_ids.tolist())
    assert tokens == script.prompts[-1] + episode.turns[-1].action_ids
    assert tuple(trajectory.token_ids[trajectory.is_action]) == sum((turn.action_ids for turn in episode.turns), ())
    assert trajectory.rewards.decode().tolist() == [0] * (trajectory.num_actions - 1) + [1]
    # As text, it is what the template gives for the whole conversation, even where a reply was cut off.
    said = "<|end|>\n<|reply|>user\nYour change does not apply. Try again.<|end|>\n<|reply|>assistant\n"
    assert chat._tokenizer.decode(script.prompts[-1]).endswith(f"<|reply|>assistant\nNo.{said}")


def test_an_episode_ends_at_each_limit_with_its_last_reply(chat):
    first = chat.count_tokens(repair_env(config()).messages(TASK))
    limits = [{"max_turns": 2}, {"max_prompt_tokens": first}, {"max_prompt_tokens": first - 1}]
    episodes = [play(Script(chat, "a", "b", GOOD), **each) for each in limits]
    assert [(each.ending, each.attempt.text) for each in episodes] == [
        ("max_turns", "b"),
        ("prompt_too_long", "a"),
        ("prompt_too_long", ""),
    ]


def test_an_evaluation_rebuilds_its_episodes_from_the_stored_replies(chat, tmp_path):
    settings, path = EvalConfig(model="m", env=config()), tmp_path / "completions.jsonl"
    for script in (Script(chat, BAD, GOOD), Script(chat)):
        [episode] = collect_episodes(settings, repair_env(settings.env), [TASK], script.policy, path).values()
        assert ([turn.text for turn in episode.turns], episode.ending) == ([BAD, GOOD], "done")


def test_gymnasium_steps_through_the_turns(tmp_path):
    repairgym.save_tasks(tmp_path / "tasks.jsonl", [TASK])
    with repairgym.make_env("tasks.jsonl", env={"entry_point": "retry:Retry", "max_turns": 2}) as env:
        env.reset()
        assert env.step("No.")[:4] == ("Your change does not apply. Try again.", 0, False, False)
        assert env.step(GOOD)[:4] == ("", 1, True, False)
        env.reset()
        assert [env.step(BAD)[1:4] for _ in range(2)] == [(0, False, False), (0, False, True)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Broken", r"retry:Broken failed on task t, at .*retry.py:\d+: ZeroDivisionError"),
        ("Wordy", "expected a list of messages"),
        ("closed", "must be a class that derives from repairgym.RepairEnv"),
        ("Missing", "cannot import the environment retry:Missing"),
    ],
)
def test_a_users_mistake_is_named(chat, name, message):
    with pytest.raises(InputError, match=message):
        play(Script(chat, GOOD), name)
    assert sys.modules["retry"].closed == ["t"] * (name == "Broken")


def test_a_models_folder_cannot_name_code_to_run(tmp_path):
    assert "entry_point" not in config().prompting
    (tmp_path / "repairgym.json").write_text('{"version": 1, "entry_point": "retry:Retry"}')
    with pytest.raises(InputError, match="may not name code"):
        trained_env(str(tmp_path))
