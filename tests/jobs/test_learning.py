"""RL raises the pass rate under each method, and the controls of a run do what they say."""

import json
import re
from pathlib import Path
from statistics import fmean

import pytest
import yaml
from huggingface_hub import ModelCard

from repairgym.actors.learner.config import SftConfig
from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.recipes.stages.rl import PRESETS
from repairgym.tasks.sources import save_tasks
from repairgym.tasks.task import Task
from support import ONE_THREAD, Replies, read_lines, run_command, sample_of, take_step

pytestmark = pytest.mark.slow
EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/environments.md").read_text(), re.S)[1]
ENV = {"template": "{{ description }}", "reply_format": "whole", "max_reply_tokens": 16}
RL = {"start_from": "base", "steps": 12, "batch_tasks": 3, "group_size": 16, "lr": 1e-3, "kl_coefficient": 0}
PPO = {"kind": "ppo", **RL, "critic": "shared", "center": "group", "gae_lambda": 1, "value_coefficient": 0.1}
GRPO = {"kind": "grpo", **RL}
PRESET_STAGES = [GRPO | {"name": name, "preset": name} for name in PRESETS]
RUINOUS = {"start_from": "grpo", "temperature": 1.3, "rewards": [{"kind": "execution", "weight": -1}], "lr": 3e-3}
RUINOUS["warmup_steps"] = 10  # The first step must leave something to lose.
CONTROLLED = [
    GRPO | RUINOUS | {"name": "ruined", "steps": 40, "validation": {"every": 1, "patience": 7}},
    GRPO | {"name": "hopeless", "steps": 6, "temperature": 20, "curriculum": {}, "mask_cut_off": True},
]


def task_of(name, number):
    tests = {"kind": "asserts", "cases": [f"assert x == {number}"]}
    return Task(id=f"{name}{number}", description=str(number), files={"main.py": "x = 0\n"}, tests=tests)


@pytest.fixture(scope="module")
def project(tmp_path_factory, new_learner, tiny_model):
    """Each of three tasks needs its own number. The model is taught four replies: that, two others, a syntax error."""
    folder, env, chat = tmp_path_factory.mktemp("learning"), RepairEnv(EnvConfig(**ENV)), Chat(tiny_model)
    for name in ("train", "twins", "validation"):
        save_tasks(folder / f"{name}.jsonl", tasks := [task_of(name, number) for number in (1, 2, 3)])
    prompts = {task.description: chat.prompt_ids(env.messages(task)) for task in tasks}
    guesses = {value: sample_of(chat.reply_ids(f"```\nx = {value}\n```")) for value in "12389("}
    groups = [Replies(ids, tuple(guesses[value] for value in f"{right}89(")) for right, ids in prompts.items()]
    learner = new_learner(tiny_model, SftConfig(steps=150, lr=3e-3))
    for _ in range(150):
        take_step(learner, *groups)
    learner.save_model(str(folder / "taught"))
    recipe = {
        "model": "taught",
        "tasks": {"train": "train.jsonl", "held_out": "twins.jsonl", "validation": "validation.jsonl"},
        "env": ENV,
        "cluster": {"dashboard": False},
        "rollout": {"backend": "transformers", **ONE_THREAD},
        "learner": ONE_THREAD,
        "stages": [PPO, GRPO, *PRESET_STAGES, *CONTROLLED],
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


@pytest.fixture(scope="module")
def rows(project):
    return train(project, "plain")


def result_of(project, stage):
    return json.loads((project / f"plain/stages/{stage}/result.json").read_text())


@pytest.mark.parametrize("stage", ["ppo", "grpo", *PRESETS])
def test_the_pass_rate_rises(stage, rows):
    """A policy that ignores the prompt passes a third at most."""
    before, after = first_and_last(rows, stage, "pass_rate")
    assert before < 0.4 < 0.7 < after


def test_dapo_samples_again_for_its_tied_groups_and_trains_on_one_batch_at_most(rows):
    own = [row for row in rows if row["stage"] == "dapo"]
    assert {row["refills"] > 0 for row in own} == {False, True}
    for row in own:
        num_groups = 3 * (1 + row["refills"])
        assert row["executed"] == 16 * num_groups
        assert row["groups_trained"] == min(round(num_groups * (1 - row["tied_groups"])) or 3, 3)


def test_a_stage_that_gets_worse_stops_early_and_ends_with_its_best_checkpoint(project, rows):
    result = result_of(project, "ruined")
    scores, best = [row["validation_pass_rate"] for row in rows if row["stage"] == "ruined"], result["best_step"]
    assert result["step"] == len(scores) == scores.index(max(scores)) + 1 + 7
    assert result["pass_at_1"] == scores[best - 1] == max(scores) > max(scores[best:])
    kept = sorted(path.name for path in (project / "plain/stages/ruined/checkpoints").iterdir())
    assert kept == [f"step-{step:08}" for step in (best, len(scores))]


def test_a_stage_with_no_signal_says_so(project, rows):
    assert set(result_of(project, "hopeless")["warnings"]) == {"no_signal", "cut_off"}
    assert result_of(project, "hopeless")["step"] == 6 and not result_of(project, "ppo")["warnings"].get("cut_off")
    manifest = json.loads(next(project.glob("plain/stages/hopeless/checkpoints/*/manifest.json")).read_text())
    assert manifest["pass_rates"] == {"train1": 0, "train2": 0, "train3": 0}


def test_the_model_card_has_the_score_and_no_path(project, rows):
    card = ModelCard.load(project / "plain/stages/ruined/model/README.md")
    assert f"| held-out | 3 | {result_of(project, 'ruined')['pass_at_1']:.1%} |" in card.text
    assert "grpo" in card.data.tags and str(project) not in card.content


def test_the_manuals_environment_trains_on_episodes_of_several_turns(project):
    assert len(EXAMPLE.splitlines()) < 50
    (project / "retry.py").write_text(EXAMPLE)
    rows = train(project, "retried", "env.entry_point=retry:Retry", "env.max_turns=2", "--stage", "grpo")
    assert max(row["logprob_gap"] for row in rows) < 1e-3
    assert any("x = (" in row.get("earlier_replies", [""])[0] for row in read_lines(project / "retried/samples.jsonl"))
    before, after = first_and_last(rows, "grpo", "pass_rate")
    assert before < 0.4 < 0.6 < after
    assert rows[0]["turns"] > 1
