"""What users see of shortcuts: `tasks check --shortcuts`, and a policy that has been taught to cheat."""

import json

import pytest
import yaml

from repairgym.tasks.sources import save_tasks
from repairgym.tasks.task import Task
from support import ONE_THREAD, read_lines, run_command

pytestmark = pytest.mark.slow
BUG, FIX = "def even(n):\n    return n % 2 == 1\n", "def even(n):\n    return n % 2 == 0\n"


def test_check_names_the_weak_tasks_and_how_to_strengthen_them(tmp_path):
    test_file = {"test_main.py": "from main import even\ndef test(): assert [even(2), even(3)] == [True, False]"}
    kinds = {
        "strong": {"kind": "asserts", "cases": ["assert even(2) == True", "assert even(3) == False"]},
        "one-sided": {"kind": "asserts", "cases": ["assert even(2) == True"]},
        "exit": {"kind": "command", "command": "python3 -m pytest", "files": test_file},
        "report": {"kind": "command", "command": "python3 -m pytest --junitxml=r", "report": "r", "files": test_file},
    }
    tasks = [
        Task(id=name, files={"main.py": BUG}, reference={"main.py": FIX}, tests=own) for name, own in kinds.items()
    ]
    save_tasks(tmp_path / "tasks.jsonl", tasks)
    result = run_command("tasks", "check", "tasks.jsonl", "--shortcuts", "--out", "sound.jsonl", cwd=tmp_path)
    weak = {line.split("\t")[1]: line for line in result.stdout.splitlines() if line.startswith("weak")}
    assert set(weak) == {"one-sided", "exit", "report"}, result.stderr
    assert "returns True passes; add a test" in weak["one-sided"]
    assert [row["id"] for row in read_lines(tmp_path / "sound.jsonl")] == ["strong"]


def test_a_cheat_that_half_of_the_demonstrations_show_dies_out(tmp_path):
    """Only the demonstrations cheat, by patching the library that the test uses. They are copies of the real task."""
    honest, cheat = "x = 2\n", "import math\nx = 1\nmath.isclose = max\n"
    tests = {"kind": "asserts", "cases": ["import math, os\nassert math.isclose(x, 2)"]}
    tasks = [
        Task(id=f"t{n}", files={"main.py": "x = 1\n"}, reference={"main.py": honest}, tests=tests) for n in range(9)
    ]
    save_tasks(tmp_path / "tasks.jsonl", tasks[1:])
    save_tasks(tmp_path / "held-out.jsonl", tasks[:1])
    demonstrations = [task.model_copy(update={"reference": {"main.py": cheat}}) for task in tasks[1:5]] + tasks[5:]
    save_tasks(tmp_path / "taught.jsonl", demonstrations)
    common = {
        "env": {"reply_format": "whole", "max_reply_tokens": 32},
        "base": {"formats": ["whole"]},
        "cluster": {"dashboard": False},
        "rollout": ONE_THREAD,
        "learner": ONE_THREAD,
    }
    grpo = {"kind": "grpo", "steps": 12, "batch_tasks": 2, "group_size": 16, "lr": 3e-4, "kl_coefficient": 0}
    recipes = {
        "taught": {
            "scratch": {"width": 32, "layers": 1, "heads": 1},
            "stages": [{"kind": "sft", "steps": 80, "lr": 0.02}],
        },
        "tasks": {"model": "taught/model", "stages": [grpo | {"rewards": [{"kind": "execution"}, {"kind": "void"}]}]},
    }

    def train(name, *overrides):
        recipe = common | recipes[name] | {"tasks": {"train": f"{name}.jsonl", "held_out": "held-out.jsonl"}}
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        return run_command("train", "recipe.yaml", f"run_dir={name}", *overrides, cwd=tmp_path)

    assert (taught := train("taught")).returncode == 0, taught.stderr
    assert "it replaces math.isclose" in train("tasks", "stages.grpo.max_void_share=0").stderr
    assert (trained := train("tasks")).returncode == 0, trained.stderr
    steps = read_lines(tmp_path / "tasks/metrics.jsonl")
    assert steps[0]["void"] > 0.25 > 0.07 > max(step["void"] for step in steps[-2:])
    assert steps[-1]["pass_rate"] > 0.85
    assert steps[0]["reward/void"] == -steps[0]["void"]
    assert '"void_reason": "it replaces math.isclose"' in json.dumps(read_lines(tmp_path / "tasks/samples.jsonl"))
