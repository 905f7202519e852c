"""No training task, and no code that is retrieved for one, holds the answer to an evaluated task."""

from datetime import date

import pytest

from repairgym.envs.prompts.context import hides_the_repair, retrieve
from repairgym.jobs.recipes.schema import TasksConfig
from repairgym.jobs.store import RunFolder, read_json
from repairgym.jobs.training.inputs.leaks import SPLIT_FILE, notes_on
from repairgym.jobs.training.inputs.task_sets import TaskSets, complete_task_sets, read_task_sets, store_task_sets
from repairgym.tasks import Task, load_tasks, save_tasks, write_diff
from repairgym.tasks.fingerprints import fingerprint
from repairgym.tasks.origins import fix_hunks, project_of
from repairgym.tasks.split import split_tasks
from support import run_command

TESTS = {"kind": "command", "command": "true"}


def function(name):
    return f"def {name}(price):\n    {name}_cost = price + {name}_tax\n    return {name}_cost\n\n\n"


def tree_of(num_files, per_file):
    return {f"m{n}.py": "".join(function(f"f{n}x{at}") for at in range(per_file)) for n in range(num_files)}


def injected(tree, project="shop"):
    for path, text in tree.items():
        for number, name in enumerate(line[4:].partition("(")[0] for line in text.split("\n") if "def " in line):
            buggy = {path: text.replace(f"+ {name}_tax", f"- {name}_tax")}
            yield Task(
                id=f"{project}-0123456789/{path}/bug-{number}",
                program=f"{project}/{path}::{name}",
                description=f"The bug is in `{name}` of {path}.",
                files=buggy,
                reference_patch=write_diff(buggy, {path: text}),
                repository={"path": f"/{project}"},
                tests=TESTS,
            )


def mined(tree):
    """The same bugs, as if a commit a day had fixed them."""
    for day, task in enumerate(injected(tree), 1):
        yield task.model_copy(update={"id": f"shop-{day:010}", "program": None, "date": date(2025, 1, day)})


def split(tasks, benchmarks=None, **settings):
    return complete_task_sets(TaskSets(list(tasks), [], benchmarks or {}), TasksConfig(train="a", **settings), None)


def prompts(sets, tree):
    shown = [sets.screen(retrieve(task, tree, "bm25")).fill(lambda task: True) for task in sets.train]
    assert shown and not any(map(hides_the_repair, shown))
    return "".join(text for task in shown for text in task.context.values())


def fixed_lines(tasks):
    return [line[1:] for task in tasks for line in task.reference_patch.split("\n") if line.startswith("+ ")]


def test_injected_bugs_are_split_by_file_and_retrieval_shows_none_of_a_held_out_file():
    sets = split(injected(tree := tree_of(5, 4)), held_out=0.2, validation=0.2)
    sides = [{path for task in own for path in task.files} for own in (sets.train, sets.held_out, sets.validation)]
    assert list(map(len, sides)) == [3, 1, 1] and set.union(*sides) == set(tree)
    shown = prompts(sets, tree)
    assert [path for path in tree if f"f{path[1]}x" in shown] == sorted(sides[0])


def test_in_a_project_of_one_file_only_the_fixed_lines_are_withheld():
    sets = split(injected(tree := tree_of(1, 12)), held_out=2)
    shown = prompts(sets, tree)
    assert (len(sets.train), len(sets.held_out)) == (10, 2)
    assert not any(line in shown for line in fixed_lines(sets.held_out))
    assert all(line in shown for line in fixed_lines(sets.train))


def test_a_fix_is_withheld_from_a_file_that_had_another_name_and_other_quotes():
    tree = tree_of(2, 1)
    train, held_out = injected(tree)
    older = tree | {"old.py": tree["m1.py"].replace(" + ", "+") + "OTHER = 1\n"}
    shown = prompts(TaskSets([train], [held_out], {}), older)
    assert "OTHER = 1" in shown and "f1x0_tax" not in shown


def test_files_that_one_fix_changes_stay_together():
    tasks = list(injected(tree_of(10, 1)))
    patches = (
        first.reference_patch + second.reference_patch for first, second in zip(tasks[:5], tasks[5:], strict=True)
    )
    tasks += [
        tasks[0].model_copy(update={"id": f"shop-{n:010}", "program": None, "reference_patch": text})
        for n, text in enumerate(patches)
    ]
    train, held_out = ({path for task in own for path in fix_hunks(task)} for own in split_tasks(tasks, 2))
    assert (len(held_out), train & held_out) == (2, set())


@pytest.mark.parametrize("path", ["m0.py", "before_a_move.py"])
def test_a_fix_that_was_revised_later_is_withheld_too(path):
    tree = tree_of(1, 3)
    train, *_ = injected(tree)
    fix = "    first = long_name_one()\n    limit = long_name_two(%s)\n    third = long_name_three()\n"
    patch = write_diff({path: ""}, {path: fix % 1 + "    gone = removed_since()\n    also_gone = removed_since()\n"})
    held_out = train.model_copy(update={"id": "shop-9876543210", "program": None, "reference_patch": patch})
    train = train.model_copy(update={"files": {"m0.py": train.files["m0.py"] + "def later():\n" + fix % 2}})
    shown = prompts(TaskSets([train], [held_out], {}), tree)
    assert "def later" in shown and "long_name" not in shown


def test_mined_tasks_are_split_by_date_and_an_agent_can_read_no_fix():
    sets = split(mined(tree_of(4, 5)), held_out=3, validation=2)
    assert [[task.date.day for task in own] for own in (sets.validation, sets.held_out)] == [[16, 17], [18, 19, 20]]
    assert not notes_on(sets.leaks, has_agent=True)


def test_a_mined_fix_is_not_shown_by_a_bug_injected_later():
    sets = split([*mined(tree := tree_of(5, 2)), *injected(tree)], held_out=0.2)
    shown = prompts(sets, tree)
    assert {task.date is None for task in sets.held_out} == {False, True}
    assert not any(line in shown for line in fixed_lines(sets.held_out))
    assert "the agent could read the fixes of 4 of 4 held-out tasks" in notes_on(sets.leaks, has_agent=True)[0]


@pytest.mark.parametrize(
    ("num_projects", "for_agent", "are_apart"), [(10, False, True), (2, False, False), (2, True, True)]
)
def test_whole_repositories_are_held_out_where_there_are_enough(num_projects, for_agent, are_apart):
    tasks = [task for n in range(num_projects) for task in injected(tree_of(10, 1), f"shop{n}")]
    train, held_out = (set(map(project_of, own)) for own in split_tasks(tasks, 0.1, for_agent=for_agent))
    assert held_out and train.isdisjoint(held_out) == are_apart


@pytest.mark.parametrize(
    "name",
    [
        "a__py-yaml-12",
        "a__py-yaml.0123abcd.func_pm__x1",
        "py-yaml-0123456789ab",
        "a__py-yaml-0123456789/b/__init__.py/bug-1",
        "defects4j/Py-Yaml-3",
    ],
)
def test_a_project_has_one_name_in_every_task_set(name):
    assert project_of(Task(id=name, image="i", repository={}, tests=TESTS)) == "py-yaml"


def program(name, right, buggy=None):
    files = {"main.py": buggy or right.replace("return", "return 1 +")}
    return Task(id=name, files=files, reference={"main.py": right}, tests={"kind": "asserts", "cases": ["assert 1"]})


def test_programs_that_differ_only_in_names_stay_on_one_side():
    forms = ["def f(a):\n    return a * {}\n", 'import os\ndef g( sum ):\n\t"""Scales."""\n\treturn(sum*{})  # Done.\n']
    tasks = [program(f"{n}/{at}", form.format(n)) for n in range(20) for at, form in enumerate(forms)]
    sets = split(tasks, held_out=10)
    train, held_out = ({task.id.partition("/")[0] for task in own} for own in (sets.train, sets.held_out))
    assert (len(sets.train), len(held_out), train & held_out) == (30, 5, set())


def test_copies_of_one_program_are_still_split_and_the_leak_is_reported():
    sets = split([program(name, "def f(a):\n    return a\n") for name in "abc"], held_out=1)
    assert (len(sets.train), sets.leaks["held-out"]["answers_in_training"]) == (2, [sets.held_out[0].id])


def test_tasks_that_only_start_from_the_same_stub_are_unrelated():
    stub = program("stub", "", "def solve():\n    pass\n")
    sets = split([stub.model_copy(update={"id": name, "description": name, "reference": None}) for name in "abc"])
    assert len(sets.train) == 2 and not notes_on(sets.leaks, has_agent=False)


def test_what_a_program_calls_is_not_renamed():
    assert fingerprint("def f(a): return min(a).x", "python") != fingerprint("def f(a): return max(a).x", "python")
    assert fingerprint("int f(int a) { return f(a); } // x", "c") == fingerprint("int g(int b){return g(b);}", "c")


def test_a_training_task_that_holds_a_benchmarks_answer_is_left_out_and_reported():
    right = "def area(w, h):\n    return w * h\n"
    others = [program(f"other{n}", f"def f(a):\n    return a * {n}\n") for n in range(4)]
    as_helper = program("helper", "def g(x, y):\n    return x * y\n\n\ndef h(x):\n    return g(x, x)\n")
    as_bug = program("bug", "def s(p, q):\n    return p + q\n", "def s(p, q):\n    return p * q\n")
    sets = TaskSets([*others[1:], as_helper, as_bug], others[:1], {"b": [program("area", right)]})
    sets = complete_task_sets(sets, TasksConfig(train="a", held_out="b"), None)
    assert sets.train == others[1:]
    assert sets.leaks["b benchmark"]["training_tasks_left_out"] == {"helper": "area", "bug": "area"}


def test_a_stored_run_keeps_its_split_and_its_leaks_are_reported(tmp_path):
    folder, (train, held_out) = RunFolder(tmp_path), injected(tree := tree_of(1, 2))
    save_tasks(folder.eval_folder() / "tasks.jsonl", [held_out])
    save_tasks(folder.training_tasks, [train := retrieve(train, tree, "bm25").fill(lambda task: True)])
    config = TasksConfig(train="absent")
    store_task_sets(sets := complete_task_sets(read_task_sets(config, folder), config, None), folder)
    assert (sets.train, sets.held_out) == ([train], [held_out])
    [note] = notes_on(read_json(tmp_path / SPLIT_FILE), has_agent=False)
    assert note.startswith("The answers to 1 of 1 held-out tasks are in the training tasks")


def test_the_split_command_writes_a_runs_split(tmp_path):
    save_tasks(tmp_path / "all.jsonl", tasks := list(injected(tree_of(10, 2))))
    assert run_command("tasks", "split", tmp_path / "all.jsonl", "--out", tmp_path).returncode == 0
    assert load_tasks(tmp_path / "held_out.jsonl") == split(tasks).held_out
