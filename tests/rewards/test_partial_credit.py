import pytest
import yaml

import repairgym
from repairgym.common.errors import InputError
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.store.folders import write_json
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.rewards.rules import verdict_reward
from repairgym.rewards.trainers import compute_score
from repairgym.tasks import verdict
from repairgym.tasks.task import Task

TESTS = "from lib import x\n" + "".join(f"def test_{n}(): assert x > {n}\n" for n in range(5))
NAMES = [f"test_lib.py::test_{number}" for number in range(5)]
LISTS = {"pass_to_pass": NAMES[:3], "fail_to_pass": NAMES[3:]}
TASK = Task(id="t", files={"lib.py": "x = 3\n"}, tests={"kind": "pytest", "files": {"test_lib.py": TESTS}, **LISTS})


@pytest.mark.parametrize(
    ("passes", "credit", "of_all"), [("11100", 0, 0.6), ("11110", 0.5, 0.8), ("01111", 0, 0.8), ("11111", 1, 1)]
)
def test_only_the_tests_that_were_to_be_repaired_earn_credit(passes, credit, of_all):
    statuses = ("passed" if mark == "1" else "failed" for mark in passes)
    judged = verdict.Verdict.of(map(verdict.TestResult, NAMES, statuses))
    assert [verdict_reward(TASK, judged, 1, rule) for rule in ("fail_to_pass", "all")] == [credit, of_all]


@pytest.mark.slow
def test_other_trainers_pay_nothing_for_a_reply_that_changes_nothing():
    assert compute_score("", "```\nx = 3\n```", TASK)["score"] == 0
    assert compute_score("", "```\nx = 3\n```", TASK, credit_for="all")["score"] == 0.6


@pytest.mark.slow
@pytest.mark.parametrize(("value", "credit", "of_all"), [(3, 0, 0.6), (4, 0.5, 0.8), (2, 0, 0.4), (5, 1, 1)])
def test_a_task_without_lists_pays_only_for_the_cases_that_its_bug_fails(value, credit, of_all, tmp_path):
    cases = [f"assert x > {number}" for number in range(5)]
    task, reply = Task(id="t", files=TASK.files, tests={"kind": "asserts", "cases": cases}), f"```\nx = {value}\n```"
    scores = [compute_score("", reply, task, **rule)["score"] for rule in ({}, {"credit_for": "fail_to_pass"})]
    assert scores == [credit, of_all]
    repairgym.save_tasks(tmp_path / "tasks.jsonl", [task])
    with repairgym.make_env(str(tmp_path / "tasks.jsonl"), sandbox={"slots": 1}) as env:
        env.reset()
        assert env.step(reply)[1] == credit


def test_a_stored_run_resumes_with_the_rule_that_it_began_with(tmp_path):
    folder, recipe = RunFolder(tmp_path), load_recipe("demo", [f"run_dir={tmp_path}"])
    stored = recipe.as_stored()
    del stored["stages"][1]["rewards"][0]["credit_for"]
    folder.recipe.write_text(yaml.safe_dump(stored))

    def rule(given, discarded=()):
        folder.adopt(adopted := folder.resumed(given, discarded), discarded)
        return adopted.stages[1].rewards[0].credit_for

    folder.stage_folder("ppo").mkdir(parents=True)
    write_json(folder.stage_folder("ppo") / "result.json", {"kind": "ppo"})
    assert [rule(recipe), rule(recipe)] == ["all", "all"]
    with pytest.raises(InputError, match=r"holds a run with stages\.ppo\.rewards"):
        rule(load_recipe("demo", ["stages.ppo.rewards.execution.credit_for=fail_to_pass"]))
    assert rule(recipe, ["ppo"]) == "fixed"


def test_tests_that_a_timeout_kept_from_running_earn_nothing_until_a_failure_is_fixed():
    def verdict_of(*statuses):
        return verdict.Verdict.of(map(verdict.TestResult, "0123", statuses))

    task = Task(id="t", files={"main.py": ""}, tests={"kind": "asserts", "cases": ["assert f()"] * 4})
    unrepaired = verdict_of("timeout", "not_run", "not_run", "not_run")
    repairs = [verdict_of("failed", "passed", "passed", "passed"), verdict_of("passed", "passed", "passed", "failed")]
    assert [verdict_reward(task, each, 1, "fixed", unrepaired) for each in repairs] == [0, 0.75]
