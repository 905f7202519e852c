"""Where a task's code comes from: its project, its place in that project's history, and the lines of its fix."""

import re
from datetime import date
from pathlib import PurePosixPath

from repairgym.tasks.languages import is_source_path
from repairgym.tasks.patches.diffs import read_diff, reference_changes, write_diff
from repairgym.tasks.patches.patch import Hunk
from repairgym.tasks.task import Task

_NAMED_IN_ID = re.compile(
    r"(?:[^/]*?__)?([^/]+?)-[0-9a-f]{10,12}(?:/.+/bug-\d+)?"
    r"|[^/]*?__([^/]+?)(?:-\d+|\.[0-9a-f]{7,}\..*)"
    r"|defects4j/(.+)-\d+"
)
"""The ids of tasks that are named after a commit, of SWE-bench and its kin, and of Defects4J."""


def project_of(task: Task) -> str:
    """The name of a repository task's project, which is the same for all its commits and in every task set."""
    assert task.repository is not None
    if named := _NAMED_IN_ID.fullmatch(task.id):
        return next(filter(None, named.groups())).lower()
    if task.repository.path is not None:
        return PurePosixPath(task.repository.path).name.lower()
    return re.sub(r"[:@][^/]*$", "", task.image or "") or task.repository.dockerfile or task.id


def fix_date(task: Task) -> date | None:
    """When its fix entered the project's history. An injected bug has no such day: its fix was always there."""
    return None if task.repository is not None and task.repository.patch else task.date


def fix_hunks(task: Task) -> dict[str, list[Hunk]]:
    """What the reference changes, by path, with a few lines around. Other files count only if it changes no source."""
    text = task.reference_patch or write_diff(task.files, task.reference or {})
    hunks = {str(edit.target or edit.source): list(edit.hunks) for edit in read_diff(text).edits}
    return {path: own for path, own in hunks.items() if is_source_path(path, task.language)} or hunks


def repaired_texts(task: Task) -> dict[str, str]:
    """A program's files after its reference, or as they are if it has none that applies."""
    changes = task.reference or reference_changes(task, task.files)
    return {path: text for path, text in {**task.files, **changes}.items() if text is not None}


def module_path(path: str) -> str:
    """A path that stays the same when a project moves its code into `src/`."""
    return path.removeprefix("src/")
