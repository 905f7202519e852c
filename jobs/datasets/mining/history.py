"""Makes tasks from commits that change source and tests, where tests fail without the change to the source."""

import re
from collections.abc import Mapping, Sequence

from repairgym.jobs.datasets.mining import trials
from repairgym.jobs.datasets.mining.project import Project, belongs_to_tests, is_source, is_test_module, is_text
from repairgym.jobs.datasets.mining.trials import Dropped, MinedTasks, TrialResult, TrialRunner
from repairgym.tasks import MAX_PATCH_BYTES, Changes, Commit, Grader, PytestTests, Snapshot, Task, write_diff

_NUM_CONFIRMATIONS = 2
_TRAILER = re.compile(r"^([\w-]+-by|Change-Id|git-svn-id): .*\n?", re.MULTILINE | re.IGNORECASE)


def mine_commits(
    project: Project, commits: Sequence[Commit], grader: Grader, runner: TrialRunner, max_lines: int, limit: int | None
) -> MinedTasks:
    seen: set[str] = set()

    def candidate(commit: Commit) -> Task | Dropped:
        task = _candidate(project, commit, max_lines, seen)
        return Dropped(project.task_id(commit.hash), task) if isinstance(task, str) else task

    return runner.collect(map(candidate, commits), lambda task: _try(grader, task), limit)


def _candidate(project: Project, commit: Commit, max_lines: int, seen: set[str]) -> Task | str:
    """Returns a task whose tests are not yet listed, or the reason that the commit cannot give one."""
    if len(commit.parents) != 1:
        return "a merge" if commit.parents else "no parent"
    paths = project.git.changed_paths(commit.parents[0], commit.hash)
    before, after = Snapshot(project.git, commit.parents[0]), Snapshot(project.git, commit.hash)
    if not any(map(is_source, paths)):
        return "no change to Python source"
    if not any(is_test_module(path) and path in after for path in paths):
        return "no change to a test module"
    old, fix = _changes(before, after, [path for path in paths if is_source(path)])
    old_tests, tests = _changes(before, after, [path for path in paths if belongs_to_tests(path)])
    if not all(map(is_text, [*old.values(), *fix.values()])):
        return "source that is not UTF-8"
    lines = [line for line in write_diff(old, fix, context=0).split("\n") if line.startswith(("+", "-"))]
    if not lines:
        return "no change to Python source"
    if sum(not line.startswith(("+++ ", "--- ")) for line in lines) > max_lines:
        return f"more than {max_lines} changed lines of source"
    if (change := "\n".join(lines)) in seen:
        return "the same change as a later commit"
    seen.add(change)
    tests = {path: text for path, text in tests.items() if is_text(text) and len(text or "") < MAX_PATCH_BYTES // 8}
    diffs = {path: trials.exact_diff(old_tests, {path: text}) for path, text in tests.items()}
    whole = {path: text for path, text in tests.items() if text is not None and not diffs[path]}
    if not any(is_test_module(path) and text for path, text in tests.items()):
        return "no change to a test module"
    patch = "".join(filter(None, diffs.values())) or None
    return Task(
        id=project.task_id(commit.hash),
        description=_TRAILER.sub("", commit.message).strip(),
        repository=project.repository(commit.parents[0], after),
        tests=PytestTests(files=whole, patch=patch, options=project.pytest_options),
        **trials.reference_fields(old, fix),
    )


def _changes(before: Mapping[str, str], after: Mapping[str, str], paths: list[str]) -> tuple[dict[str, str], Changes]:
    """The old and new text of the files that differ in more than their mode."""
    old, new = ({path: files[path] for path in paths if path in files} for files in (before, after))
    return old, {path: new.get(path) for path in paths if new.get(path) != old.get(path)}


def _try(grader: Grader, task: Task) -> TrialResult:
    buggy = trials.run_tests(grader, task)
    if not trials.failures(buggy):
        problem = trials.first_problem(buggy)
        return TrialResult(reason="tests that hit a limit" if problem else "no test fails before", detail=problem)
    repaired = trials.run_tests(grader, task, repaired=True)
    failed, passed = set(trials.failures(buggy)), set(trials.passes(buggy))
    # A module that cannot be imported yet reports none of its tests by their real names.
    fail_to_pass = [name for name in trials.passes(repaired) if name in failed or name not in buggy]
    if not fail_to_pass:
        return TrialResult(reason="the failing tests fail after too", detail=trials.first_problem(repaired))
    pass_to_pass = [name for name in trials.passes(repaired) if name in passed]
    return trials.confirm(grader, task, fail_to_pass, pass_to_pass, _NUM_CONFIRMATIONS)
