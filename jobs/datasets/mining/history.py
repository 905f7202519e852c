"""Makes tasks from commits that change source and tests, where tests fail without the change to the source."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from repairgym.envs.prompts.suspects import locate
from repairgym.jobs.datasets.descriptions import description_of
from repairgym.jobs.datasets.mining import trials
from repairgym.jobs.datasets.mining.project import Project
from repairgym.jobs.datasets.mining.trials import Dropped, MinedTasks, TrialResult, TrialRunner
from repairgym.sandbox import Sandbox
from repairgym.tasks import MAX_PATCH_BYTES, Changes, Commit, Snapshot, Task, write_diff
from repairgym.tasks.languages import main_language
from repairgym.tasks.patches.patch import is_text

_NUM_CONFIRMATIONS = 2
_MERGE_LINE = re.compile(r"\AMerge .*|^See merge request .*|^#? ?Conflicts:(\n#?\t.*)*", re.MULTILINE)
_BACK_MERGE = re.compile(r"Merge (remote-tracking )?branch '(\w+/)?(main|master)'( of \S+)? into ")
_TRAILER = re.compile(r"^([\w-]+-by|Change-Id|git-svn-id): .*\n?", re.MULTILINE | re.IGNORECASE)


def mine_commits(
    project: Project,
    commits: Sequence[Commit],
    grader: Sandbox,
    runner: TrialRunner,
    max_lines: int,
    limit: int | None,
    keep_messages: bool,
) -> MinedTasks:
    """A merge is one change. The commits that it brings in are tried themselves only if it is no candidate."""
    seen, merged = set[str](), set[str]()
    dates = {project.task_id(commit.hash): commit.date for commit in commits}

    def candidate(commit: Commit) -> Task | Dropped:
        task = "part of a merge" if commit.hash in merged else _candidate(project, commit, max_lines, seen)
        if isinstance(task, str):
            return Dropped(project.task_id(commit.hash), task)
        if len(commit.parents) > 1:
            parts = project.git.log(f"{commit.parents[0]}..{commit.hash}")[1:]
            merged.update(each.hash for each in parts)
            story = _MERGE_LINE.sub("", commit.message).strip() or "\n\n".join(each.message for each in parts[::-1])
            return task.model_copy(update={"description": _TRAILER.sub("", story).strip()})
        return task

    def finish(task: Task, result: TrialResult) -> Task:
        task = task.model_copy(update={"date": dates[task.id], "suspects": tuple(map(tuple, result.suspects))})
        if keep_messages:
            return task
        assert task.repository is not None
        messages = dict(zip(result.fail_to_pass, result.messages, strict=False))
        description = description_of(task, Snapshot(project.git, task.repository.commit), messages)
        return task.model_copy(update={"description": description, "described_by": "tests"})

    return runner.collect(map(candidate, commits), lambda task: _try(grader, task), limit, finish=finish)


def _candidate(project: Project, commit: Commit, max_lines: int, seen: set[str]) -> Task | str:
    """Returns a task whose tests are not yet listed, or the reason that the commit cannot give one."""
    if not commit.parents:
        return "no parent"
    if _BACK_MERGE.match(commit.message):
        return "a merge of the main branch into another"
    paths = project.git.changed_paths(commit.parents[0], commit.hash)
    before, after = Snapshot(project.git, commit.parents[0]), Snapshot(project.git, commit.hash)
    no_source = "no change to source" if project.command else "no change to Python source"
    if not (sources := [path for path in paths if project.is_source(path, after)]):
        return no_source
    if not any(project.is_test_module(path) and path in after for path in paths):
        return "no change to a test module"
    if not before:
        return "the project's first commit"
    old, fix = _changes(before, after, sources)
    old_tests, tests = _changes(before, after, [path for path in paths if project.belongs_to_tests(path)])
    if not all(is_text(text or "") for text in [*old.values(), *fix.values()]):
        return "source that is not UTF-8"
    lines = [line for line in write_diff(old, fix, context=0).split("\n") if line.startswith(("+", "-"))]
    if not lines:
        return no_source
    if sum(not line.startswith(("+++ ", "--- ")) for line in lines) > max_lines:
        return f"more than {max_lines} changed lines of source"
    if (change := "\n".join(lines)) in seen:
        return "the same change as a later commit"
    seen.add(change)
    tests = {
        path: text for path, text in tests.items() if is_text(text or "") and len(text or "") < MAX_PATCH_BYTES // 8
    }
    diffs = {path: trials.exact_diff(old_tests, {path: text}) for path, text in tests.items()}
    whole = {path: text for path, text in tests.items() if text is not None and not diffs[path]}
    if not (modules := [path for path, text in tests.items() if text and project.is_test_module(path)]):
        return "no change to a test module"
    patch = "".join(filter(None, diffs.values())) or None
    return Task(
        id=project.task_id(commit.hash),
        description=_TRAILER.sub("", commit.message).strip(),
        language=(project.command and main_language(fix)) or "python",
        repository=project.repository(commit.parents[0], before if project.command else after),
        **project.tests(after, modules, files=whole, patch=patch),
        **trials.reference_fields(old, fix),
    )


def _changes(before: Mapping[str, str], after: Mapping[str, str], paths: list[str]) -> tuple[dict[str, str], Changes]:
    """The old and new text of the files that differ in more than their mode."""
    old, new = ({path: files[path] for path in paths if path in files} for files in (before, after))
    return old, {path: new.get(path) for path in paths if new.get(path) != old.get(path)}


def _try(grader: Sandbox, task: Task) -> TrialResult:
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
    if (result := trials.confirm(grader, task, fail_to_pass, pass_to_pass, _NUM_CONFIRMATIONS)).reason:
        return result
    listed = trials.with_test_lists(task, result.fail_to_pass, result.pass_to_pass)
    unnamed = listed.model_copy(update={"description": ""})  # The commit's message could point to the fix.
    return replace(result, suspects=list(grader.inspect(locate, unnamed)()))
