"""`tasks`."""

import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from repairgym.common.errors import InfrastructureError, InputError
from repairgym.jobs.cli import histories
from repairgym.jobs.cli.options import (
    Address,
    Backend,
    Image,
    MaxTimeouts,
    Slots,
    Tasks,
    refuse_to_overwrite,
    sandbox_config,
)

if TYPE_CHECKING:
    from repairgym.jobs.datasets.mining.project import Project

app = Typer(help="Make, check and convert tasks.", no_args_is_help=True)
Out = Annotated[Path, Option(help="Where to write the tasks.")]
Limit = Annotated[int | None, Option(min=1, help="Stop once a repository has given this many tasks.")]
Setup = Annotated[
    str | None, Option(help="A shell command that builds the tests' environment in /opt/env, once for each commit.")
]
Venv = Annotated[
    Path | None,
    Option(help="A virtual environment for the tests. By default, what the repository declares is installed."),
]
PytestArgs = Annotated[str | None, Option(help="More arguments for the repository's pytest, as one string.")]


@app.command()
def check(
    tasks: Tasks,
    out: Annotated[Path | None, Option(help="Where to write the sound tasks.")] = None,
    shortcuts: Annotated[
        bool, Option("--shortcuts", help="Also try cheats, and list the tasks that are weak.")
    ] = False,
    max_timeouts: MaxTimeouts = None,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Check, twice over, that each bug fails and each reference passes. Lists the tasks that are flaky or broken."""
    from repairgym.jobs.console import progress, say
    from repairgym.jobs.evaluation.grade import describe
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.sandbox.environments import Environments
    from repairgym.tasks.check import check_tasks
    from repairgym.tasks.shortcuts import find_weak
    from repairgym.tasks.sources import load_tasks, save_tasks

    refuse_to_overwrite(out, tasks)
    loaded, checks = load_tasks(tasks), []
    config = sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=max_timeouts, cache_size=0)
    with open_grader(config, loaded, address) as grader, progress("checking", len(loaded)) as advance:
        for each in check_tasks(loaded, grader):
            checks.append(each)
            advance("")
        if shortcuts:
            environments, sound = Environments(config), [each.task for each in checks if each.finding == "sound"]
            tried = find_weak(sound, grader, lambda task: environments.prepare(task).tree)
            checks = [next(tried) if each.finding == "sound" else each for each in checks]
    for each in checks:
        if each.finding != "sound":
            print(f"{each.finding}\t{each.task.id}\t{' '.join(each.reason.split())[:300]}")
    if out is not None:
        save_tasks(out, [each.task for each in checks if each.finding == "sound"])
    findings: Counter[str] = Counter(each.finding for each in checks)
    say(f"{describe(findings)}{f'; wrote the sound ones to {out}' if out else ''}")
    if findings["unchecked"]:
        raise InfrastructureError(f"{findings['unchecked']} tasks could not be run")


@app.command()
def convert(tasks: Tasks, out: Out) -> None:
    """Write a benchmark, or tasks in any form that can be read, as RepairGym's JSON Lines."""
    from repairgym.jobs.console import say
    from repairgym.tasks.sources import load_tasks, save_tasks

    refuse_to_overwrite(out, tasks)
    save_tasks(out, loaded := load_tasks(tasks))
    say(f"Wrote {out}: {len(loaded)} tasks")


@app.command()
def mine(
    repo: Annotated[Path, Argument(help="A local git repository with pytest tests. It is only read.")],
    out: Out,
    revision: Annotated[str, Option(help="The commits, as for `git log`: a branch, or a range A..B.")] = "HEAD",
    limit: Limit = None,
    max_lines: Annotated[int, Option(min=1, help="The most lines of source that a commit adds and removes.")] = 200,
    setup: Setup = None,
    venv: Venv = None,
    pytest_args: PytestArgs = None,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Make repair tasks from commits whose tests fail before and pass after. The same command resumes."""
    from repairgym.jobs.datasets.mining.run import Mining

    config = sandbox_config(backend=backend, image=image, slots=slots)
    Mining(_project(repo, setup, venv, pytest_args), revision, out, limit, config, address).mine(max_lines)


@app.command()
def inject(
    programs: Annotated[
        str,
        Argument(help="Correct Python code with tests: a git repository, tasks, or a benchmark such as MBPP."),
    ],
    out: Out,
    per_program: Annotated[
        int, Option(min=1, help="The most tasks from one program, or function of a repository.")
    ] = 4,
    seed: int = 0,
    revision: Annotated[str | None, Option(help="The repository's commit. By default HEAD.")] = None,
    limit: Limit = None,
    setup: Setup = None,
    venv: Venv = None,
    pytest_args: PytestArgs = None,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Make repair tasks by small mutations that the tests catch. On a repository, the same command resumes."""
    from repairgym.jobs.console import say
    from repairgym.jobs.datasets.mining.project import is_project
    from repairgym.jobs.datasets.mining.run import Mining
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.tasks.inject import inject_bugs
    from repairgym.tasks.sources import load_tasks, save_tasks

    refuse_to_overwrite(out, programs)
    config = sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=1)
    if is_project(folder := Path(programs).expanduser()):
        project = _project(folder, setup, venv, pytest_args)
        Mining(project, revision or "HEAD", out, limit, config, address).inject(per_program, seed)
        return
    if revision or limit or setup or venv or pytest_args:
        raise InputError(
            "--revision, --limit, --setup, --venv and --pytest-args are for a repository with pytest tests, "
            f"and {programs} is none"
        )
    correct = load_tasks(programs)
    with open_grader(config, correct, address) as grader:
        injection = inject_bugs(correct, grader, per_program, seed)
    if not injection.tasks:
        raise InputError(f"made {injection.describe()}")
    save_tasks(out, injection.tasks)
    say(f"Wrote {out}: {injection.describe()}")


def _project(folder: Path, setup: str | None, venv: Path | None, pytest_args: str | None) -> "Project":
    from repairgym.jobs.datasets.mining.project import Project
    from repairgym.tasks.git import Git

    try:
        options = tuple(shlex.split(pytest_args or ""))
        if not all(option and option.isprintable() for option in options):
            raise ValueError("an argument is empty, or holds a tab or a line end")
    except ValueError as error:
        raise InputError(f"--pytest-args: {error}") from None
    return Project(Git.at(folder), setup, venv, options)


app.command()(histories.pairs)
app.command()(histories.add_tests)
app.command()(histories.add_feedback)
