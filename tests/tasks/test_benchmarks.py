"""Published benchmarks. The folder and command layouts are tested on small ones made here."""

import os
from collections import Counter

import pytest

from repairgym.common.rows import read_rows, write_rows
from repairgym.sandbox.grader import LocalGrader
from repairgym.tasks.making.check import check_tasks
from repairgym.tasks.patches.diffs import parse_diff
from repairgym.tasks.sources import load_tasks, save_tasks
from support import git_repository, run_command

JAVA = "package %s;\npublic class ONE { public static int f() { return %d; } }\n"
JAVA_TEST = (
    "package %s;\npublic class %s { @org.junit.Test public void t() { org.junit.Assert.assertEquals(1, %s.ONE.f()); } }"
)


def findings(tasks):
    with LocalGrader() as grader:
        return [(check.finding, check.reason) for check in check_tasks(tasks, grader)]


@pytest.mark.parametrize(
    ("path", "kinds", "image"),
    [
        ("swe-bench/verified.parquet", {"pytest": 150, "command": 350}, "swebench/sweb.eval.x86_64.astropy_1776_"),
        ("swe-gym/train-sample.jsonl", {"pytest": 10}, "xingyaoww/sweb.eval.x86_64.getmoto_s_moto-7365"),
    ],
)
def test_swe_rows_load_and_their_patches_parse(path, kinds, image, data, tmp_path):
    tasks = load_tasks(data / path)
    assert Counter(task.tests.kind for task in tasks) == kinds
    assert tasks[0].image.startswith(image)
    for task in tasks:
        assert parse_diff(task.reference_patch).edits
        assert parse_diff(task.tests.patch).edits
        assert task.tests.fail_to_pass
    save_tasks(tmp_path / "native.jsonl", tasks)
    assert load_tasks(tmp_path / "native.jsonl") == tasks


def test_a_models_published_patches_parse(data):
    patches = [row.fields["model_patch"] or "" for row in read_rows(data / "swe-bench/lite_predictions_aider.jsonl.gz")]
    assert len(patches) == 300
    assert all(bool(parse_diff(patch).edits) == bool(patch.strip()) for patch in patches)


@pytest.mark.slow
@pytest.mark.parametrize("language", ["python", "java", "cpp", "js"])
def test_humanevalfix_in_each_language(language, data):
    tasks = load_tasks(data / "humanevalpack" / language)
    assert len(tasks) == 164
    assert findings(tasks[:3]) == [("sound", "")] * 3


@pytest.mark.slow
def test_the_source_trees_of_quixbugs_and_humaneval_java(tmp_path):
    files = {
        "src/main/java/humaneval/buggy/ONE.java": JAVA % ("humaneval.buggy", 0),
        "src/main/java/humaneval/correct/ONE.java": JAVA % ("humaneval.correct", 1),
        "src/test/java/humaneval/TEST_ONE.java": JAVA_TEST % ("humaneval", "TEST_ONE", "humaneval.buggy"),
        "java_programs/ONE.java": JAVA % ("java_programs", 0),
        "correct_java_programs/ONE.java": JAVA % ("correct_java_programs", 1),
        "java_testcases/junit/ONE_TEST.java": JAVA_TEST % ("java_testcases.junit", "ONE_TEST", "java_programs"),
        "python_programs/one.py": "x = 0",
        "correct_python_programs/one.py": "x = 1",
        "python_testcases/test_one.py": "from python_programs.one import x\ndef test_x(): assert x == 1",
    }
    support = [
        "conftest.py",
        "python_testcases/load_testdata.py",
        "python_testcases/node.py",
        "java_programs/Node.java",
    ]
    support += ["java_programs/WeightedEdge.java", "java_testcases/junit/QuixFixOracleHelper.java"]
    git_repository(tmp_path, files | dict.fromkeys(support, ""))
    assert findings(load_tasks(tmp_path)) == [("sound", "")] * 3
    assert [task.id for task in load_tasks(f"{tmp_path}:python")] == ["quixbugs/python/one"]


@pytest.mark.slow
def test_a_hugging_face_data_set_is_read_by_name(tmp_path):
    """From the client's cache, offline."""
    home, commit = tmp_path / "datasets--owner--bugs", "a" * 40
    task = {"files": {"main.py": ""}, "tests": {"kind": "asserts", "cases": ["f()"]}}
    for split in ("train", "test"):
        write_rows(home / f"snapshots/{commit}/data/{split}-00000-of-00001.jsonl", [{"id": split, **task}])
    (home / "refs").mkdir()
    (home / "refs/main").write_text(commit)
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    for source, split in [("owner/bugs", "test"), ("owner/bugs:train", "train")]:
        assert f'"id": "{split}"' in run_command("tasks", "convert", source, "--out", "/dev/stdout", env=offline).stdout
    assert run_command("tasks", "convert", "owner/none", "--out", "/dev/stdout", env=offline).returncode == 2
