from collections import Counter
from datetime import date

import pytest

from repairgym.common.errors import InputError
from repairgym.jobs.recipes.schema import TasksConfig
from repairgym.jobs.store import RunFolder
from repairgym.jobs.training.inputs.task_sets import TaskSets, complete_task_sets, read_task_sets
from repairgym.jobs.training.schedule import weighted
from repairgym.sandbox.grader import LocalGrader
from repairgym.tasks.sources import load_tasks, save_tasks


def test_correct_programs_are_never_evaluated_as_if_they_were_bugs():
    programs, config = load_tasks("builtin:programs"), TasksConfig(train="a", held_out="b", inject=1)
    with LocalGrader() as grader:
        sets = complete_task_sets(TaskSets(programs[:2], programs[2:4], {}), config, grader)
        assert [task.files != task.reference for task in sets.held_out] == [True, True]
        with pytest.raises(InputError, match="the same as their reference"):
            complete_task_sets(TaskSets(programs[:2], programs[2:4], {"more": programs[4:6]}), config, grader)


def dated(path, name, days):
    tasks = load_tasks(f"builtin:micro:{len(days)}")
    updates = ({"id": f"{name}{day}", "program": None, "date": date(2025, 1, day)} for day in days)
    save_tasks(path / name, [task.model_copy(update=own) for task, own in zip(tasks, updates, strict=True)])
    return str(path / name)


def test_sources_are_mixed_by_weight_and_split_by_date(tmp_path):
    few, many = dated(tmp_path, "few", [1, 2]), dated(tmp_path, "many", range(1, 11))
    config = TasksConfig(train=[{"source": few, "weight": 3}, many], held_out_since="2025-01-09")
    sets = read_task_sets(config, folder := RunFolder(tmp_path / "run"))
    epoch = weighted(sets.train, [task.weight for task in sets.train])
    assert Counter(task.id[:3] for task in epoch) == {"few": 30, "man": 10}
    assert [task.id for task in complete_task_sets(sets, config, None).held_out] == ["many9", "many10"]
    assert {task.weight for task in read_task_sets(TasksConfig(train=[few, many]), folder).train} == {1}
    with pytest.raises(InputError, match="both have a task 'few1'"):
        read_task_sets(TasksConfig(train=[few, few]), folder)
    with pytest.raises(InputError, match="from 2025-01-01 to 2025-01-10"):
        complete_task_sets(sets, TasksConfig(train=many, held_out_since="2026-01-01"), None)
