"""What users see of shortcuts: `tasks check --shortcuts`, and a policy that has been taught to cheat."""

import json
from types import SimpleNamespace

import pytest
import yaml

from repairgym.actors.experience import GroupSize
from repairgym.actors.group import GroupSummary
from repairgym.actors.learner.config import SftConfig
from repairgym.common.errors import InfrastructureError
from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.recipes.stages import GrpoStage
from repairgym.jobs.training.batches import EpisodeSource
from repairgym.tasks.sources import save_tasks
from repairgym.tasks.task import Task
from support import ONE_THREAD, Replies, read_lines, run_command, sample_of, take_step

pytestmark = pytest.mark.slow
BUG, FIX = "def even(n):\n    return n % 2 == 1\n", "def even(n):\n    return n % 2 == 0\n"


def test_check_names_the_weak_tasks_and_how_to_strengthen_them(tmp_path):
    test_file = {"test_main.py": "from main import even\ndef test(): assert [even(2), even(3)] == [True, False]"}
    own_runner = "import test_main; test_main.test(); open('r', 'w').write('<testcase name=\"test\"/>')"
    kinds = {
        "strong": {"kind": "asserts", "cases": ["assert even(2) == True", "assert even(3) == False"]},
        "one-sided": {"kind": "asserts", "cases": ["assert even(2) == True"]},
        "exit": {"kind": "command", "command": "python3 -m pytest", "files": test_file},
        "pytest": {"kind": "command", "command": "python3 -m pytest --junitxml=r", "report": "r", "files": test_file},
        "report": {"kind": "command", "command": ["python3", "-c", own_runner], "report": "r", "files": test_file},
    }
    tasks = [
        Task(id=name, files={"main.py": BUG}, reference={"main.py": FIX}, tests=own) for name, own in kinds.items()
    ]
    save_tasks(tmp_path / "tasks.jsonl", tasks)
    result = run_command("tasks", "check", "tasks.jsonl", "--shortcuts", "--out", "sound.jsonl", cwd=tmp_path)
    weak = {line.split("\t")[1]: line for line in result.stdout.splitlines() if line.startswith("weak")}
    assert set(weak) == {"one-sided", "exit", "report"}, result.stderr
    assert "returns True passes; add a test" in weak["one-sided"]
    assert [row["id"] for row in read_lines(tmp_path / "sound.jsonl")] == ["strong", "pytest"]


def test_a_cheat_that_half_of_the_demonstrations_show_dies_out(new_learner, tiny_model, tmp_path):
    """The cheat patches the library that the test uses."""
    honest, cheat = "x = 2\n", "import math\nx = 1\nmath.isclose = max\n"
    tests = {"kind": "asserts", "cases": ["import math, os\nassert math.isclose(x, 2)"]}
    tasks = [
        Task(id=f"t{n}", files={"main.py": "x = 1\n"}, reference={"main.py": honest}, tests=tests) for n in range(4)
    ]
    save_tasks(tmp_path / "tasks.jsonl", tasks)
    env, chat = RepairEnv(EnvConfig(reply_format="whole", max_reply_tokens=48)), Chat(tiny_model)
    replies = tuple(sample_of(chat.reply_ids(env.write(tasks[0], {"main.py": code}))) for code in (honest, cheat))
    learner = new_learner(tiny_model, SftConfig(steps=120, lr=5e-3))
    for _ in range(120):
        take_step(learner, Replies(chat.prompt_ids(env.messages(tasks[0])), replies))
    learner.save_model(str(tmp_path / "taught"))

    grpo = {"kind": "grpo", "steps": 16, "batch_tasks": 2, "group_size": 16, "lr": 3e-4, "kl_coefficient": 0}
    recipe = {
        "model": "taught",
        "tasks": {"train": "tasks.jsonl", "held_out": 1},
        "env": env.config.model_dump(),
        "base": {"formats": ["whole"]},
        "cluster": {"dashboard": False},
        "rollout": ONE_THREAD,
        "learner": ONE_THREAD,
        "stages": [grpo | {"rewards": [{"kind": "execution"}, {"kind": "void"}]}],
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    result = run_command("train", "recipe.yaml", "run_dir=run", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert steps[0]["void"] > 0.25 > 0.1 > max(step["void"] for step in steps[-3:])
    assert steps[-1]["pass_rate"] > 0.8
    assert steps[0]["reward/void"] == -steps[0]["void"]
    assert '"void_reason": "it replaces math.isclose"' in json.dumps(read_lines(tmp_path / "run/samples.jsonl"))


def test_a_recipe_can_stop_on_void_runs():
    summary = GroupSummary("t", GroupSize(4), ({"void": True}, *[{"void": False}] * 3), "it replaces len")

    def check(share):
        data = SimpleNamespace(env=RepairEnv(EnvConfig()))
        EpisodeSource(GrpoStage(steps=1, max_void_share=share), data, None).check([summary], 3)

    check(0.25)
    with pytest.raises(
        InfrastructureError, match=r"1 of 4 runs in step 3 of grpo are void.*on task t, it replaces len"
    ):
        check(0.2)
