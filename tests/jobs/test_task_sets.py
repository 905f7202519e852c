import pytest

from repairgym.common.errors import InputError
from repairgym.jobs.recipes.schema import TasksConfig
from repairgym.jobs.training.task_sets import TaskSets, complete_task_sets
from repairgym.sandbox.grader import LocalGrader
from repairgym.tasks.sources import load_tasks


def test_correct_programs_are_never_evaluated_as_if_they_were_bugs():
    programs, config = load_tasks("builtin:programs"), TasksConfig(train="a", held_out="b", inject=1)
    with LocalGrader() as grader:
        sets = complete_task_sets(TaskSets(programs[:2], programs[2:4], {}), config, grader)
        assert [task.files != task.reference for task in sets.held_out] == [True, True]
        with pytest.raises(InputError, match="the same as their reference"):
            complete_task_sets(TaskSets(programs[:2], programs[2:4], {"more": programs[4:6]}), config, grader)
