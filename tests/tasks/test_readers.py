"""Published task sets are read from their real rows where we have some, and else from rows in their form."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.common import InputError, read_rows, write_rows
from repairgym.sandbox import LocalGrader
from repairgym.sandbox.guest.plugins.node_ids import aliases
from repairgym.sandbox.log_parsers import parser_for
from repairgym.tasks import Patch, load_tasks, read_diff, reference_of, save_tasks, write_diff
from repairgym.tasks.making.inject import inject_bugs
from repairgym.tasks.patches.diffs import reverse_diff
from support import grade


@pytest.fixture
def load(tmp_path):
    def read(*rows):
        write_rows(tmp_path / "rows.jsonl", rows)
        tasks = load_tasks(tmp_path / "rows.jsonl")
        save_tasks(tmp_path / "ours.jsonl", tasks)
        assert load_tasks(tmp_path / "ours.jsonl") == tasks
        return tasks

    return read


@pytest.fixture(scope="module")
def grader():
    with LocalGrader() as started:
        yield started


@pytest.fixture
def rows(data):
    return lambda name: [row.fields for row in read_rows(data / name)]


def test_every_listed_test_of_verified_can_be_reported_or_is_explained(data, caplog):
    tasks = {task.id.partition("__")[2]: task for task in load_tasks(data / "swe-bench/verified.parquet")}
    for task in tasks.values():
        assert task.language == "python" and task.date
        if task.tests.kind == "pytest":
            assert all(".py::" in name for name in task.tests.listed)
        else:
            assert parser_for(task)("") == {}
    assert "python setup.py install" in tasks["django-7530"].tests.build and tasks["django-7530"].repository.writable
    assert "'pytest<7.2'" in tasks["astropy-8707"].repository.image_setup
    assert "test_stdin[/mymodule.py]" in "".join(tasks["pylint-7080"].tests.listed)
    assert "t.py::test_stdin[/mymodule.py]" in aliases("t.py::test_stdin[/testbed/tests/mymodule.py]")
    assert sum(task.caveat is not None for task in tasks.values()) == 9
    assert "httpbin.org): psf__requests-1724" in caplog.text


def test_multilingual_keeps_its_languages_builds_and_trace(load, rows):
    given = rows("formats/swe-bench-multilingual.jsonl")
    tasks = load(*given)
    assert [task.language for task in tasks[:2]] == ["java", "go"] and "python" not in {t.language for t in tasks}
    for row, task in zip(given, tasks, strict=True):
        assert task.image == row["image"] and task.repository.writable
        assert "Test Output" not in task.tests.command[-1] and "git apply" not in task.tests.build
        assert ("set -x" in task.tests.command[-1]) == ("set +x" not in row["eval_script"])
    with pytest.raises(InputError, match="Multilingual lacks it"):
        load({name: value for name, value in given[1].items() if name not in ("image", "eval_script")})


def test_no_image_is_guessed_for_rebench_or_live(load, rows, caplog):
    [second] = rows("formats/swe-rebench-v2.jsonl")
    first = {name: value for name, value in second.items() if name not in ("image_name", "language")}
    new, old = load(second, first | {"instance_id": "a", "docker_image": "own/a"}, first | {"instance_id": "b"})
    assert (new.image, new.language, new.repository.folder) == (second["image_name"], "c", "/netcdf-c")
    assert (old.image, old.language, old.repository.folder) == ("own/a", "python", None)
    assert "1 tasks are left out, because SWE-rebench has published no image" in caplog.text
    live = rows("formats/swe-bench-live.jsonl")
    assert load(*live)[0].image == "starryzhang/sweb.eval.x86_64.pylint-dev_1776_astroid-1616:latest"
    assert load(live[0] | {"docker_image": "own/b"})[0].image == "own/b"


def test_swe_smiths_patch_makes_the_bug(load, rows):
    [row] = rows("formats/swe-smith.jsonl")
    [task], [bare] = load(row), load(row | {"problem_statement": "", "created_at": ""})
    assert (str(task.date), bare.date) == ("2025-03-21", None)
    assert (task.image, task.repository.patch) == (row["image_name"], row["patch"])
    assert '\n-        if keyarr.dtype.kind in "mM":\n' in task.reference_patch
    assert row["FAIL_TO_PASS"][0] in bare.description


def test_a_companys_issue_keeps_its_fix_and_its_own_image_and_gets_no_other(load, caplog):
    fix, test = write_diff({"a.py": "bug\n"}, {"a.py": "fix\n"}), write_diff({}, {"test_a.py": "pass\n"})
    row = {"repo": "acme/app", "problem_statement": "", "patch": fix, "test_patch": test}
    row |= {"FAIL_TO_PASS": ["test_a.py::test"], "PASS_TO_PASS": []}
    columns = ["image", "image_name", "docker_image", "other"]
    tasks = load(*(row | {"instance_id": column, column: "acme/app:1"} for column in columns))
    assert [(task.image, task.reference_patch, task.repository.patch) for task in tasks] == [
        ("acme/app:1", fix, None)
    ] * 3
    assert "1 tasks are left out, because they name no `image`" in caplog.text


def test_harbor_tasks_are_found_at_every_depth_and_one_that_downloads_says_so(tmp_path):
    for name, verifier in {"a": "# pip install x", "a/inner": "", "group/b": "apt-get install -y curl"}.items():
        (tmp_path / name / "tests").mkdir(parents=True)
        files = {"task.toml": "environment.docker_image = 'i'", "instruction.md": "", "tests/test.sh": verifier}
        for path, text in files.items():
            (tmp_path / name / path).write_text(text)
    assert {task.id: task.caveat for task in load_tasks(tmp_path)} == {
        "a": None,
        "b": "its verifier downloads packages",
    }


def test_no_setting_of_a_harbor_task_is_dropped_without_a_word(tmp_path, caplog):
    settings = {"sized": "memory = '1.5G'\nstorage = '512M'", "placed": "workdir = '/srv'", "staged": "[[steps]]"}
    for name, more in settings.items():
        (tmp_path / name / "tests").mkdir(parents=True)
        files = {"task.toml": f"[environment]\ndocker_image = 'i'\n{more}", "instruction.md": "", "tests/test.sh": ""}
        for path, text in files.items():
            (tmp_path / name / path).write_text(text)
    placed, sized = load_tasks(tmp_path)
    assert (sized.limits.memory_mb, sized.limits.disk_mb, sized.caveat) == (1536, 512, None)
    assert "workdir" in placed.caveat and "they have several steps" in caplog.text


def test_an_id_that_was_saved_as_a_float_is_the_same_id(load):
    row = {"task_id": 7.0, "text": "Set x.", "code": "x = 1", "test_list": ["assert x == 1"]}
    assert [task.id for task in load(row)] == ["mbpp/7"]


def test_a_known_format_that_is_not_supported_is_refused_by_its_name(load, rows):
    known = {"Multi-SWE-bench": rows("formats/multi-swe-bench.jsonl")[0], "SWE-bench Pro": {"dockerhub_tag": "a"}}
    for name, row in (known | {"LiveCodeBench": {"private_test_cases": ""}}).items():
        with pytest.raises(InputError, match=f"line 1: this is a row of {name}, which is not supported"):
            load(row)


TEXTS = st.none() | st.text("ab\n", min_size=1, max_size=30)


@given(TEXTS, TEXTS)
def test_a_reversed_diff_undoes_the_diff(before, after):
    old, new = ({} if text is None else {"a b.py": text} for text in (before, after))
    undone = read_diff(reverse_diff(write_diff(old, {"a b.py": after}))).apply(new)
    assert undone == ({} if before == after else {"a b.py": before})


def test_mbpp_plus_keeps_its_extra_tests_and_its_tuples(load, rows, grader):
    given = rows("formats/mbppplus.jsonl")
    tasks = load(*given)
    assert [len(t.tests.cases) for t in tasks] == [len(r["base_input"]) + len(r["plus_input"]) for r in given]
    assert "[(3, 4, 5, 6), (5, 7, 4, 10)]" in tasks[0].tests.cases[0]
    assert [grade(grader, task).status for task in tasks] == ["passed"] * 3
    in_order = "def similar_elements(a, b):\n    return sorted(set(a) & set(b), key=str)%s\n"
    right, short = (grade(grader, tasks[0], Patch.from_files({"main.py": in_order % end})) for end in ("", "[:3]"))
    assert right.status == "passed"
    assert short.status == "failed" and all(test.status == "passed" for test in short.tests[:3])


def test_the_hubs_evalplus_scripts_give_their_inputs(load, grader):
    script = "import numpy as np\n%sinputs = [[1.0], [3.0]]\n%sassertion(%s(*inp), exp, 1e-03)\n"
    half = {"task_id": "HumanEval/2", "prompt": "def half(x):\n", "canonical_solution": "    return x / 2\n"}
    half |= {"entry_point": "half", "test": script % ("def check(candidate):\n    ", "    ", "candidate")}
    third = {"task_id": 9, "prompt": "A third.", "code": "def third(x):\n    return x / 3", "test_list": ["assert 1"]}
    tasks = load(half, third | {"test": script % ("", "", "third")})
    assert [(task.id, len(task.tests.cases)) for task in tasks] == [("humaneval+/2", 2), ("mbpp+/9", 2)]
    near, far = (Patch.from_files({"main.py": f"def half(x):\n    return x / 2 + {by}\n"}) for by in (1e-4, 1e-2))
    assert [grade(grader, tasks[0], patch).status for patch in (near, far)] == ["passed", "failed"]


def test_apps_and_taco_as_rows_and_folders(load, grader, tmp_path):
    printed = {"inputs": ["1 2\n", ["3 4"]], "outputs": ["3", ["7 "]]}
    called = {"fn_name": "pair", "inputs": [[1], [2]], "outputs": [[1, 2], [[2, 3]]]}
    codes = [
        "a, b = map(int, input().split())\nprint(a + b)",
        "class Solution:\n  def pair(s, n: int): return n, n + 1",
    ]
    given = [
        {"question": code, "input_output": json.dumps(tests), "solutions": json.dumps(["print 'old'", code])}
        for tests, code in zip((printed, called), codes, strict=True)
    ]
    unusable = [{"input_output": ""}, {"solutions": ""}, {"input_output": f'{{"inputs": [{"9" * 5000}]}}'}]
    tasks = load(given[0] | {"problem_id": 7}, given[1], *(given[0] | each for each in unusable))
    assert [task.id[:5] for task in tasks] == ["apps/", "taco/"]
    bugs = inject_bugs(tasks, grader, 1).tasks
    assert [(grade(grader, t).status, grade(grader, t, reference_of(t)).status) for t in bugs] == [
        ("failed", "passed")
    ] * 2
    (folder := tmp_path / "apps/7").mkdir(parents=True)
    for name, text in given[0].items():
        (folder / f"{name}.{'txt' if name == 'question' else 'json'}").write_text(text)
    assert load_tasks(folder.parent) == tasks[:1]


def test_code_contests_pairs_a_rejected_program_with_the_nearest_accepted_one(load, grader):
    right, wrong = (f"a, b = map(int, input().split())\nprint(a {sign} b)\n" for sign in "+*")
    row = {"name": "1_A. Sum", "description": "Add.", "public_tests": {"input": ["2 2"], "output": ["4"]}}
    row |= {"generated_tests": {"input": ["1 2"], "output": ["3\n"]}, "time_limit": None}
    row["solutions"] = {"language": [1, 3, 3], "solution": ["print 4", "print(sum(map(int,input().split())))", right]}
    [task] = load(
        row | {"incorrect_solutions": {"language": [3], "solution": [wrong]}}, row | {"incorrect_solutions": {}}
    )
    assert re.fullmatch(r"code-contests/1_A-\w{6}", task.id) and task.reference == {"main.py": right}
    assert [grade(grader, task, patch).status for patch in (None, reference_of(task))] == ["failed", "passed"]
