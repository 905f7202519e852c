"""`import repairgym`, and the examples of its page and of the tutorial."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import repairgym
from support import asserts_task, read_lines

PAGE = Path(__file__).parents[2] / "docs" / "python.md"
*QUICK_EXAMPLES, EXPERIMENT = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
TASK = asserts_task("x = 1\n", "assert x == 2")
RECIPE = {
    "scratch": {"width": 16, "layers": 1, "heads": 1},
    "cluster": {"dashboard": False},
    "tasks": {"train": "builtin:micro:6", "held_out": 2},
    "env": {"reply_format": "whole", "max_reply_tokens": 8},
    "base": {"formats": ["whole"]},
    "rollout": {"backend": "transformers"},
    "stages": [{"kind": "ppo", "steps": 1, "batch_tasks": 2, "group_size": 2}],
}


def run_script(folder, source):
    (folder / "experiment.py").write_text(source)
    result = subprocess.run([sys.executable, "experiment.py"], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_examples_run_without_torch_or_ray(tmp_path):
    loaded = "import sys\nprint(sorted({'gymnasium', 'ray', 'torch'} & sys.modules.keys()))"
    assert run_script(tmp_path, "\n".join([*QUICK_EXAMPLES, loaded])) == "['gymnasium']\n"


def test_the_tutorial_runs_and_shows_the_real_prompt(tmp_path):
    page = PAGE.with_name("tutorial.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", re.sub(r"(?s)````.*?````", "", page), re.DOTALL)
    assert run_script(tmp_path, "\n".join(blocks)) == re.search(r"(?s)````text\n(.*?)````", page)[1]


def test_the_import_alone_loads_nothing(tmp_path):
    source = (
        "import repairgym, sys\nprint([name for name in sys.modules if name.startswith(('repairgym', 'pydantic'))])"
    )
    assert run_script(tmp_path, source) == "['repairgym']\n"


@pytest.mark.slow
def test_a_script_trains_with_a_reward_that_it_defines(tmp_path):
    (tmp_path / "ppo-micro").write_text(yaml.safe_dump(RECIPE))  # A file takes the shipped recipe's place.
    assert run_script(tmp_path, EXPERIMENT).splitlines()[-2:] == ["base 0.0", "ppo 0.0"]
    samples = read_lines(tmp_path / "runs/brief/samples.jsonl")
    assert [row["rewards"]["brevity"] for row in samples] == [-len(row["completion"]) / 1000 for row in samples] != []


def test_a_repair_is_a_diff_a_reply_or_files():
    diff = "--- a/main.py\n+++ b/main.py\n@@ -1 +1 @@\n-x = 1\n+x = 2\n"
    repairs = [diff, "```\nx = 2\n```", {"main.py": "x = 3\n"}, "No idea."]
    verdicts = repairgym.grade([TASK] * 4, iter(repairs))
    assert [verdict.status for verdict in verdicts] == ["passed", "passed", "failed", "patch_error"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: repairgym.grade([TASK], []), "a repair for each of the 1 tasks, got 0"),
        (lambda: repairgym.grade([TASK], "x"), "a list of repairs"),
        (lambda: repairgym.grade([TASK], [None]), "the repair of t is neither"),
        (lambda: repairgym.grade([TASK], [{}], sandbox={"slot": 1}), "did you mean 'slots'"),
        (lambda: repairgym.make_env("builtin:micro:2", env={"reply_format": "prose"}), "reply_format"),
        (lambda: repairgym.train(RECIPE, {"run_dir": Path("run"), "sed": 1}), "did you mean 'seed'"),
        (lambda: repairgym.train("demo", {"stages.ppo.rewards.format.function": lambda _: 0}), "top level of a file"),
    ],
)
def test_a_mistake_is_an_input_error(call, message):
    with pytest.raises(repairgym.InputError, match=message):
        call()
