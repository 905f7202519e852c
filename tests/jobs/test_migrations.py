"""Stored work knows its tasks again, by today's digest or by the names that release 4ad24b3 gave them."""

import pytest

from repairgym.envs import EnvConfig
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.remote.packaging import RECIPE_FILE, pack
from repairgym.jobs.store.migrations import upgrade_evaluation
from repairgym.tasks import Task, save_tasks
from repairgym.tasks.fingerprints import digest_of

ROWS = [
    {"files": {"main.py": "é = '\"'\n"}, "tests": {"kind": "stdio", "cases": [{"output": "1"}], "held_back": [0]}},
    {"files": {"a.py": ""}, "tests": {"kind": "asserts", "cases": ["assert x"]}, "date": "2025-01-31", "weight": 2},
    {
        "repository": {"path": "/project", "requirements": ["six"], "patch": "a diff"},
        "tests": {"kind": "pytest", "fail_to_pass": ["t.py::t"], "env": {"A": "b"}, "build": "make"},
        "feedback": [{"text": "Look.", "correct": True}, {"text": "No.", "correct": False, "repair": {"a": "b"}}],
    },
    {"image": "i", "repository": {"writable": True}, "tests": {"kind": "harbor", "folder": "/tests"}},
]
TASKS = [Task(id=str(number), **row) for number, row in enumerate(ROWS)]
RELEASED_DIGEST, RELEASED_FILE = "b182a8622ba5020e", "carried/24957710bc7f-tasks.jsonl"


def test_a_released_evaluation_knows_its_tasks_and_no_others():
    stored = {"tasks": RELEASED_DIGEST, "model": "m", "agent": {"tools": ["edit"]}}
    today = EnvConfig(agent={"tools": ["edit"]}).model_dump(mode="json") | {"tasks": digest_of(TASKS), "model": "m"}
    assert upgrade_evaluation(stored, TASKS) == upgrade_evaluation(today, TASKS) == today
    assert upgrade_evaluation(stored, TASKS[1:])["tasks"] == RELEASED_DIGEST


def test_a_job_names_its_tasks_as_the_release_did(tmp_path, monkeypatch):
    monkeypatch.setattr("repairgym.jobs.remote.packaging.carry_repositories", lambda tasks, *_, **__: tasks)
    save_tasks(tmp_path / "given.jsonl", TASKS)
    pack(load_recipe("ppo-micro", [f"tasks.train={tmp_path}/given.jsonl"]), [], tmp_path)
    assert load_recipe(tmp_path / RECIPE_FILE).tasks.train == RELEASED_FILE


@pytest.mark.parametrize(
    ("change", "is_another_task"),
    [
        ({"repository": ROWS[2]["repository"] | {"patch": "another bug"}}, True),
        ({"tests": ROWS[2]["tests"] | {"held_back": ["t.py::t"]}}, True),
        ({"suspects": [("a.py", 1, 2)]}, True),
        ({"date": "2025-01-31", "weight": 3}, False),
        ({"language": "python", "limits": {"memory_mb": 1024}}, False),
    ],
)
def test_the_digest_changes_with_all_that_changes_a_prompt_or_a_verdict(change, is_another_task):
    assert (digest_of([Task(id="2", **ROWS[2] | change)]) != digest_of([TASKS[2]])) == is_another_task


def test_a_new_field_changes_no_digest():
    class Later(Task):
        difficulty: int = 0

    assert digest_of([Later(id=str(number), **row) for number, row in enumerate(ROWS)]) == digest_of(TASKS)
