"""`grade`, `tasks check` and `tasks convert`, through the command line."""

import json
import os
import subprocess
import sys

import pytest

from repairgym.common.rows import write_rows
from support import read_lines, run_command

BUGGY, FIXED = "a, b = map(int, input().split())\nprint(a - b)\n", "a, b = map(int, input().split())\nprint(a + b)\n"
TESTS = {"kind": "stdio", "cases": [{"input": "1 2\n", "output": "3\n"}, {"input": "1 0\n", "output": "1\n"}]}
TASK = {"id": 1, "files": {"main.py": BUGGY}, "reference": {"main.py": FIXED}, "tests": TESTS}
DIFF = "--- a/main.py\n+++ b/main.py\n@@ -2 +2 @@\n-print(a - b)\n+print(a + b)\n"


@pytest.fixture
def run(tmp_path):
    write_rows(tmp_path / "tasks.jsonl", [TASK])
    return lambda *arguments, **options: run_command(*arguments, cwd=tmp_path, **options)


def test_every_form_of_prediction_is_graded_in_order(run, tmp_path):
    predictions = [
        {"task_id": "1", "patch": DIFF},
        {"instance_id": 1, "model_patch": None, "model_name_or_path": "m"},
        {"task_id": 1, "files": {"main.py": FIXED}},
        {"task_id": 1, "completion": f"Here:\n```python\n{FIXED}```"},
        {"task_id": 1, "completion": "No idea."},
        {"task_id": 1, "patch": "x" * (9 << 20)},
    ]
    write_rows(tmp_path / "p.jsonl", predictions)
    assert run("grade", "tasks.jsonl", "p.jsonl", "--out", "out.jsonl").returncode == 0
    results = read_lines(tmp_path / "out.jsonl")
    assert [(row["status"], row["passed"], row["total"]) for row in results] == [
        ("passed", 2, 2),
        ("failed", 1, 2),
        ("passed", 2, 2),
        ("passed", 2, 2),
        ("patch_error", 0, 2),
        ("patch_error", 0, 2),
    ]
    assert "larger than 8 MB" in results[-1]["message"]


def test_fail_fast_leaves_the_tests_after_a_failure_unrun(run, tmp_path):
    assert run("grade", "tasks.jsonl", "--buggy", "--fail-fast", "--out", "out.jsonl").returncode == 0
    [row] = read_lines(tmp_path / "out.jsonl")
    assert (row["status"], [test["status"] for test in row["tests"]]) == ("failed", ["failed", "not_run"])


def test_predictions_keyed_by_id_from_a_pipe_and_results_to_standard_output(run):
    result = run(
        "grade", "tasks.jsonl", "/dev/stdin", "--out", "/dev/stdout", input=json.dumps({"1": {"model_patch": DIFF}})
    )
    assert json.loads(result.stdout)["status"] == "passed"


@pytest.mark.parametrize(
    ("arguments", "row", "message"),
    [
        (["p.jsonl"], {"task_id": 2, "patch": ""}, "p.jsonl, line 1: task_id: there is no task '2'"),
        (["p.jsonl"], {"task_id": 1, "pach": DIFF}, "line 1: give exactly one of"),
        (["p.jsonl"], {"task_id": 1, "files": []}, "line 1: files:"),
        (["p.jsonl", "--buggy"], {}, "exactly one of PREDICTIONS"),
        (["nothing.jsonl"], {}, "cannot read nothing.jsonl"),
        (["--buggy", "--out", "tasks.jsonl"], {}, "would overwrite an input"),
    ],
)
def test_bad_input_is_named_and_earlier_results_are_kept(run, tmp_path, arguments, row, message):
    write_rows(tmp_path / "p.jsonl", [row])
    (tmp_path / "out.jsonl").write_text("earlier")
    result = run("grade", "tasks.jsonl", "--out", "out.jsonl", *arguments)
    assert (result.returncode, (tmp_path / "out.jsonl").read_text()) == (2, "earlier")
    assert message in result.stderr


def test_grading_imports_neither_torch_nor_ray(run):
    result = run("grade", "tasks.jsonl", "--reference", "--out", "o", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "1 passed" in result.stderr
    assert "pydantic" in imported
    assert not imported & {"torch", "ray", "transformers"}


def test_check_reports_flaky_and_broken_tasks_and_writes_the_sound_ones(run, tmp_path):
    coin = {"kind": "asserts", "cases": ["import random\nassert random.random() < 0.5"] * 40}
    tasks = [TASK, TASK | {"id": "no bug", "files": {"main.py": FIXED}}, TASK | {"id": "no fix", "reference": {}}]
    write_rows(tmp_path / "mixed.jsonl", [*tasks, {"id": "coin", "files": {"main.py": ""}, "tests": coin}])
    result = run("tasks", "check", "mixed.jsonl", "--out", "sound.jsonl")
    findings = [line.split("\t")[:2] for line in result.stdout.splitlines()]
    assert findings == [["broken", "no bug"], ["broken", "no fix"], ["flaky", "coin"]]
    assert [row["id"] for row in read_lines(tmp_path / "sound.jsonl")] == ["1"]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["humanevalpack/python/humanevalpack.jsonl", "quixbugs/quixbugs_python.jsonl"])
def test_the_references_of_a_converted_benchmark_pass(run, tmp_path, data, path):
    assert run("tasks", "convert", data / path, "--out", "native.jsonl.gz").returncode == 0
    assert run("grade", "native.jsonl.gz", "--reference", "--out", "out.jsonl").returncode == 0
    assert {row["status"] for row in read_lines(tmp_path / "out.jsonl")} == {"passed"}


@pytest.mark.slow
def test_given_an_address_the_tests_run_on_the_cluster(run, tmp_path):
    code = "from repairgym.cluster.session import ray_session\nwith ray_session():\n    import ray\n"
    code += "    print(ray.get_runtime_context().gcs_address, flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as head:
        address = next(line for line in head.stdout if line.startswith("127.")).strip()
        # Without bubblewrap on its PATH, the command cannot have run the tests itself.
        env = os.environ | {"PATH": ""}
        del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # A user has not set it.
        result = run("grade", "tasks.jsonl", "--reference", "--out", "o", "--address", address, env=env)
        head.communicate("\n")
    assert "1 passed" in result.stderr
    assert run("grade", "tasks.jsonl", "--buggy", "--out", "o", "--address", address).returncode == 3
