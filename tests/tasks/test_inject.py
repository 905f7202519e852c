import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

from repairgym.sandbox.grader import LocalGrader
from repairgym.tasks.making.inject import inject_bugs
from repairgym.tasks.making.joining import join_bugs
from repairgym.tasks.making.mutations import mutate, mutations
from repairgym.tasks.patches.patch import Patch
from repairgym.tasks.sources import load_tasks
from repairgym.tasks.split import split_tasks
from repairgym.tasks.verdict import Submission
from support import asserts_task, run_command

PROGRAMS = load_tasks("builtin:programs")


def statuses(tasks, patch_of):
    with LocalGrader() as grader:
        return {verdict.status for verdict in grader.grade(Submission(task, patch_of(task)) for task in tasks)}


def test_a_mutation_keeps_the_formatting():
    source = "def f(a):\r\n\ts = 'é+'  ;  return (a)   -(\r\n  max(s) ) # a - b\r\n"
    assert [mutate(source, [mutation]) for mutation in mutations(source)] == [
        source.replace("   -(", "   +("),
        source.replace("max", "min"),
    ]


@given(st.sampled_from(PROGRAMS))
def test_every_mutant_is_another_program_that_differs_in_one_line(task):
    source = task.files["main.py"]
    for mutation in mutations(source):
        mutant = mutate(source, [mutation])
        assert ast.dump(ast.parse(mutant)) != ast.dump(ast.parse(source))
        assert sum(old != new for old, new in zip(source.split("\n"), mutant.split("\n"), strict=True)) == 1


def test_only_mutants_that_the_tests_catch_are_kept():
    weak = asserts_task("def f(a):\n    unused = 1\n    return a + a\n", "assert f(2) == 4")
    wrong = asserts_task("x = 1 + 1", "assert x == 3").model_copy(update={"id": "wrong"})
    with LocalGrader() as grader:
        injection = inject_bugs([weak, wrong], grader, per_program=9)
    assert [task.files["main.py"] for task in injection.tasks] == [weak.files["main.py"].replace("+", "-")]
    assert injection.skipped == {"mutants that no test catches": 3, "programs that fail their own tests": 1}


@pytest.mark.slow
def test_injected_tasks_are_sound_and_split_by_program(tmp_path):
    result = run_command("tasks", "inject", "builtin:programs", "--out", tmp_path / "bugs.jsonl", "--per-program", 2)
    assert result.returncode == 0, result.stderr
    tasks = load_tasks(tmp_path / "bugs.jsonl")
    assert statuses(tasks, lambda task: Patch()) == {"failed"}
    assert statuses(tasks, lambda task: Patch.from_files(task.reference)) == {"passed"}
    train, held_out = split_tasks(tasks, 0.25)
    assert len(held_out) == pytest.approx(len(tasks) / 4, abs=2)
    assert not {task.reference["main.py"] for task in train} & {task.reference["main.py"] for task in held_out}


def test_the_micro_suite_is_sound_repeatable_and_has_no_program_twice():
    tasks = load_tasks("builtin:micro:400")
    assert tasks[:50] == load_tasks("builtin:micro:50")
    assert len({task.reference["main.py"] for task in tasks}) == 400
    pairs = [zip(t.files["main.py"].split("\n"), t.reference["main.py"].split("\n"), strict=True) for t in tasks]
    assert {sum(old != new for old, new in lines) for lines in pairs} == {1, 2, 3}
    assert statuses(tasks[:100], lambda task: Patch()) == {"failed"}
    assert statuses(tasks[:100], lambda task: Patch.from_files(task.reference)) == {"passed"}


def test_each_bug_of_a_generated_module_fails_one_test_of_its_own():
    tasks = load_tasks("builtin:micro-module:60")
    assert tasks[:9] == load_tasks("builtin:micro-module:9") != load_tasks("builtin:micro-module:9:1")
    assert statuses(tasks, lambda task: Patch.from_files(task.reference)) == {"passed"}
    functions = [
        zip(t.files["main.py"].split("\n\n"), t.reference["main.py"].split("\n\n"), strict=True) for t in tasks
    ]
    bugs = [[old != new for old, new in pairs] for pairs in functions]
    assert set(map(sum, bugs)) == {1, 2, 3, 4, 5, 6}
    with LocalGrader() as grader:
        verdicts = grader.grade(Submission(task, Patch()) for task in tasks)
        assert [[test.status != "passed" for test in verdict.tests] for verdict in verdicts] == bugs


def program(name, code, case):
    return asserts_task(code, case).model_copy(update={"id": name, "description": f"{name} works."})


def test_joined_programs_have_independent_bugs_and_share_no_name():
    programs = [
        program(f"{n}{k}", f"def {n}(a):\n    return a + {k}", f"assert {n}(1) == {k + 1}")
        for n in "fg"
        for k in (2, 3)
    ]
    with LocalGrader() as grader:
        joined = join_bugs(inject_bugs(programs, grader, 4), grader, size=2, per_module=12)
        verdicts = list(grader.grade(Submission(task, Patch()) for task in joined.tasks))
    modules = {task.family for task in joined.tasks}
    assert sorted(name for module in modules for name in module.split("+")) == ["f2", "f3", "g2", "g3"]
    assert all("f" in module and "g" in module for module in modules)
    bugs = [["/bug-" in part for part in task.id.split("+")] for task in joined.tasks]
    assert [[test.status != "passed" for test in verdict.tests] for verdict in verdicts] == bugs
    assert set(map(sum, bugs)) == {1, 2}
    assert statuses(joined.tasks, lambda task: Patch.from_files(task.reference)) == {"passed"}


def test_programs_that_disturb_each_other_or_fill_no_module_are_counted():
    first = program("f", "from math import floor as cut\ndef f(a):\n    return cut(a + 1)\n", "assert f(0.5) == 1")
    second = program("g", "from math import ceil as cut\ndef g(a):\n    return cut(a + 1)\n", "assert g(0.5) == 2")
    with LocalGrader() as grader:
        injection = inject_bugs([first, second], grader, 1)
        pair, triple = (join_bugs(injection, grader, size, 1) for size in (2, 3))
    assert not pair.tasks and pair.skipped["modules whose programs disturb each other"] == 1
    assert not triple.tasks and triple.skipped["programs that fill no module"] == 2
