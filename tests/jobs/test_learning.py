"""RL raises the pass rate: under PPO, under GRPO, and in the manual's custom environment."""

import re
from pathlib import Path
from statistics import fmean

import pytest
import yaml

from repairgym.actors.learner.config import SftConfig
from repairgym.actors.rollout.sampler import Sample
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.envs.repair import RepairEnv
from repairgym.tasks.sources import save_tasks
from repairgym.tasks.task import Task
from support import ONE_THREAD, Replies, read_lines, run_command, take_step

pytestmark = pytest.mark.slow
EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/environments.md").read_text(), re.S)[1]
ENV = {"template": "{{ description }}", "reply_format": "whole", "max_reply_tokens": 16}
RL = {"start_from": "base", "steps": 12, "batch_tasks": 3, "group_size": 16, "lr": 1e-3, "kl_coefficient": 0}
PPO = {"kind": "ppo", **RL, "critic": "shared", "center": "group", "gae_lambda": 1, "value_coefficient": 0.1}


def task_of(name, number):
    tests = {"kind": "asserts", "cases": [f"assert x == {number}"]}
    return Task(id=f"{name}{number}", description=str(number), files={"main.py": "x = 0\n"}, tests=tests)


@pytest.fixture(scope="module")
def project(tmp_path_factory, new_learner, tiny_model):
    """Each of three tasks needs its own number. The model is taught four replies: that, two others, a syntax error."""
    folder, env, chat = tmp_path_factory.mktemp("learning"), RepairEnv(EnvConfig(**ENV)), Chat(tiny_model)
    for name in ("train", "twins"):
        save_tasks(folder / f"{name}.jsonl", tasks := [task_of(name, number) for number in (1, 2, 3)])
    prompts = {task.description: chat.prompt_ids(env.messages(task)) for task in tasks}
    guesses = {value: Sample(chat.reply_ids(f"```\nx = {value}\n```")) for value in "12389("}
    groups = [Replies(ids, tuple(guesses[value] for value in f"{right}89(")) for right, ids in prompts.items()]
    learner = new_learner(tiny_model, SftConfig(steps=150, lr=3e-3))
    for _ in range(150):
        take_step(learner, *groups)
    learner.save_model(str(folder / "taught"))
    recipe = {
        "model": "taught",
        "tasks": {"train": "train.jsonl", "held_out": "twins.jsonl"},
        "env": ENV,
        "cluster": {"dashboard": False},
        "rollout": {"backend": "transformers", **ONE_THREAD},
        "learner": ONE_THREAD,
        "stages": [PPO, {"kind": "grpo", **RL}],
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder


def train(project, run, *overrides):
    result = run_command("train", "recipe.yaml", f"run_dir={run}", *overrides, cwd=project)
    assert result.returncode == 0, result.stderr
    return read_lines(project / run / "metrics.jsonl")


def first_and_last(rows, stage, metric):
    values = [row[metric] for row in rows if row["stage"] == stage]
    return values[0], fmean(values[-4:])


def test_the_pass_rate_rises_under_ppo_and_grpo(project):
    """A policy that ignores the prompt passes a third at most."""
    rows = train(project, "plain")
    for stage in ("ppo", "grpo"):
        before, after = first_and_last(rows, stage, "pass_rate")
        assert before < 0.4 < 0.7 < after


def test_the_manuals_environment_trains_on_episodes_of_several_turns(project):
    assert len(EXAMPLE.splitlines()) < 50
    (project / "retry.py").write_text(EXAMPLE)
    rows = train(project, "retried", "env.entry_point=retry:Retry", "env.max_turns=2", "--stage", "grpo")
    assert max(row["logprob_gap"] for row in rows) < 1e-3
    assert any("x = (" in row.get("earlier_replies", [""])[0] for row in read_lines(project / "retried/samples.jsonl"))
    before, after = first_and_last(rows, "grpo", "pass_rate")
    assert before < 0.4 < 0.6 < after
    assert rows[0]["turns"] > 1
