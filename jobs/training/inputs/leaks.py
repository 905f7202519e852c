"""Keeps the answers to a run's evaluated tasks out of its training tasks, and reports any that remain."""

from collections.abc import Mapping, Sequence
from typing import Any

from repairgym.tasks import Task
from repairgym.tasks.answers import Answers

SPLIT_FILE = "split.json"
"""The report, in a run's folder."""
Report = dict[str, Any]


def notes_on(report: Report, *, has_agent: bool) -> list[str]:
    """What a reader of the scores must know."""
    notes = []
    for name, own in report.items():
        count = f"of {own['num_tasks']} {name} tasks"
        if leaked := own["answers_in_training"]:
            notes.append(f"The answers to {len(leaked)} {count} are in the training tasks, such as {leaked[0]}")
        elif left_out := own["training_tasks_left_out"]:
            notes.append(f"{len(left_out)} training tasks were left out, because they hold answers to {name} tasks")
        if has_agent and own["readable_by_an_agent"]:
            notes.append(
                f"In training, the agent could read the fixes of {own['readable_by_an_agent']} {count} in its "
                "repositories; only other repositories, or later commits, give a score that is free of that"
            )
    return notes


def without_answers(
    train: Sequence[Task], evaluated: Mapping[str, Sequence[Task]], *, may_leave_out: bool = True
) -> tuple[list[Task], Report]:
    """The training tasks that hold no answer to these sets, and a report with an entry for each set.

    If none would be left, as when a model is evaluated on what it was trained on, the leak is only reported.
    """
    answers = {name: Answers(tasks) for name, tasks in evaluated.items()}
    given: dict[str, dict[str, set[str]]] = {name: {} for name in answers}
    for task in train:
        for name, own in answers.items():
            if task_ids := own.given_by(task):
                given[name][task.id] = task_ids
    left_out = set[str]()
    for holders in given.values():
        if may_leave_out and len(left_out.union(holders)) < len(train):
            left_out.update(holders)
    kept, report = [task for task in train if task.id not in left_out], {}
    for name, holders in given.items():
        readable = set[str]()
        for task in kept:
            readable |= answers[name].readable_from(task)
        report[name] = {
            "num_tasks": len(evaluated[name]),
            "answers_in_training": sorted(
                {each for key, own in holders.items() if key not in left_out for each in own}
            ),
            "training_tasks_left_out": {key: min(own) for key, own in holders.items() if key in left_out},
            "readable_by_an_agent": len(readable),
        }
    return kept, report
