"""The `tasks` commands, which make tasks. Those that work on a set of tasks are in `task_sets`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from repairgym.common import InputError, as_input_error
from repairgym.jobs.cli import options, task_sets
from repairgym.jobs.console import say

if TYPE_CHECKING:
    from repairgym.jobs.datasets.mining.project import Project

app = Typer(help="Make, check and convert tasks.", no_args_is_help=True)
for command in (
    task_sets.check,
    task_sets.show,
    task_sets.prepare,
    task_sets.describe,
    task_sets.split,
    task_sets.convert,
):
    app.command()(command)
Folder = Annotated[Path, Argument(help="The folder that `tasks pairs` wrote.")]
Limit = Annotated[int | None, Option(min=1, help="Stop once a repository has given this many tasks.")]
Setup = Annotated[str | None, Option(help="A shell command that builds each commit's test environment in /opt/env.")]
Venv = Annotated[Path | None, Option(help="The tests' virtual environment. By default, built as the repository says.")]
PytestArgs = Annotated[str | None, Option(help="More arguments for the repository's pytest, as one string.")]


@app.command()
def mine(
    repo: Annotated[Path, Argument(help="A local git repository, or a folder of one. It is only read.")],
    out: options.TasksOut,
    revision: Annotated[str, Option(help="The commits, as for `git log`: a branch, or a range A..B.")] = "HEAD",
    limit: Limit = None,
    max_lines: Annotated[int, Option(min=1, help="The most lines of source that a commit adds and removes.")] = 200,
    test: Annotated[str | None, Option(help="A test command in place of pytest. It must write --report.")] = None,
    report: Annotated[str | None, Option(help="The JUnit XML file that --test writes, or a glob pattern.")] = None,
    commit_messages: Annotated[
        bool, Option("--commit-messages", help="Describe tasks by their commits' messages, which may tell the fix.")
    ] = False,
    setup: Setup = None,
    venv: Venv = None,
    pytest_args: PytestArgs = None,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """Make repair tasks from a repository's commits. It takes those that make failing tests pass, and can resume."""
    from repairgym.jobs.datasets.mining.run import Mining
    from repairgym.tasks.task import check_path

    config = options.sandbox_config(backend=backend, image=image, slots=slots)
    if (test is None) != (report is None) or (test is not None and (pytest_args or not test.strip())):
        raise InputError("--test takes a command, needs --report to name its tests, and cannot go with --pytest-args")
    with as_input_error("--report", ValueError):
        project = replace(_project(repo, setup, venv, pytest_args), command=test, report=report and check_path(report))
    Mining(project, revision, out, limit, config, address).mine(max_lines, keep_messages=commit_messages)


@app.command()
def inject(
    programs: Annotated[str, Argument(help="Correct Python code with tests: a git repository, tasks, or a benchmark.")],
    out: options.TasksOut,
    per_program: Annotated[int, Option(min=1, help="The most tasks from one program or function.")] = 4,
    edits: Annotated[int, Option(min=1, help="How many of a repository's functions have a bug in each task.")] = 1,
    join: Annotated[int, Option(min=1, help="Join this many programs into each task, with a bug in some of them.")] = 1,
    seed: options.Seed = 0,
    revision: Annotated[str | None, Option(help="The repository's commit. By default HEAD.")] = None,
    limit: Limit = None,
    setup: Setup = None,
    venv: Venv = None,
    pytest_args: PytestArgs = None,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """Make repair tasks by putting bugs in correct code. The tests must catch each. It can resume."""
    from repairgym.jobs.datasets.mining.project import is_project
    from repairgym.jobs.datasets.mining.run import Mining
    from repairgym.jobs.evaluation.grade import TrackedGrader
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.jobs.evaluation.journal import Journal
    from repairgym.tasks import load_tasks, save_tasks
    from repairgym.tasks.making.inject import inject_bugs
    from repairgym.tasks.making.joining import join_bugs

    options.refuse_to_overwrite(out, programs)
    config = options.sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=1)
    if is_project(folder := Path(programs).expanduser()):
        if join > 1:
            raise InputError("--join is for separate programs; in a repository, --edits gives a task several bugs")
        project = _project(folder, setup, venv, pytest_args)
        Mining(project, revision or "HEAD", out, limit, config, address).inject(per_program, seed, edits)
        return
    if revision or limit or setup or venv or pytest_args or edits > 1:
        raise InputError(
            "--edits, --revision, --limit, --setup, --venv and --pytest-args are for a repository with pytest tests, "
            f"and {programs} is none"
        )
    correct = load_tasks(programs)
    with open_grader(config, correct, address) as sandbox, Journal(sandbox, config, out) as journal:
        grader = TrackedGrader(journal, "running the programs")
        injection = inject_bugs(correct, grader, per_program, seed)
        if join > 1:
            injection = join_bugs(injection, grader, join, per_program, seed)
    if not injection.tasks:
        raise InputError(f"made {injection.describe()}")
    save_tasks(out, injection.tasks)
    say(f"Wrote {out}: {injection.describe()}")


@app.command()
def pairs(
    log: Annotated[str, Argument(help="An online judge's log as CSV, JSON Lines or Parquet, or the Coffee data set.")],
    out: Annotated[Path, Option(help="The data set's folder.")],
    problems: Annotated[list[Path] | None, Option(help="The problems' descriptions and tests.")] = None,
    column: Annotated[list[str] | None, Option(metavar="ROLE=NAME", help="Name a column, as in author=Login.")] = None,
    language: Annotated[
        Literal["python", "java", "c", "cpp", "javascript"] | None, Option(help="The language of rows that name none.")
    ] = None,
    accepted: Annotated[list[str] | None, Option(help="The log's word for a pass, if it is an unusual one.")] = None,
    dates: Annotated[Literal["day-first", "month-first"] | None, Option(help="How to read 03/04/2024.")] = None,
    held_out: Annotated[
        float, Option(min=0, help="Pairs to keep for evaluation, as a count or, below 1, a share. No problem is split.")
    ] = 0.1,
    verify: Annotated[bool, Option("--verify", help="Run every submission, to check the log's results.")] = False,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """Make repair tasks from a log of submitted programs. Each pairs a rejected one with its author's accepted one."""
    from repairgym.jobs.datasets.histories import assembly, pairing
    from repairgym.tasks.histories.log import LogConfig

    if malformed := next((each for each in column or () if "=" not in each), None):
        raise InputError(f"--column {malformed}: write it as ROLE=NAME, such as author=Login")
    inputs, resolved = [Path(log), *(problems or ())], out.expanduser().resolve()
    if inside := next((path for path in inputs if path.resolve().parent == resolved), None):
        raise InputError(f"{inside} is in --out {out}, whose files are rewritten; keep it elsewhere")
    columns = {role.strip().lower(): name for role, name in (each.split("=", 1) for each in column or ())}
    config = LogConfig(columns=columns, language=language, accepted=tuple(accepted or ()), dates=dates)
    histories = pairing.read_histories(log, config, problems or ())
    sandbox = options.sandbox_config(backend=backend, image=image, slots=slots)
    with assembly.updating(out, sandbox, address, is_first=True) as (folder, runner):
        pairing.store_pairs(histories, folder, runner, held_out, verify=verify)


@app.command()
def add_tests(
    data: Folder,
    model: Annotated[str | None, Option(help="A model to propose inputs. Without it, examples are mutated.")] = None,
    endpoint: options.Endpoint = None,
    concurrency: options.Concurrency = 8,
    per_problem: Annotated[int, Option(min=1, help="The most tests to add to a problem.")] = 35,
    seed: Annotated[int, Option(min=0, help="The random seed.")] = 0,
    max_prompt_tokens: options.PromptTokens = 4096,
    max_reply_tokens: options.ReplyTokens = 256,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """Generate more tests for the output of `tasks pairs`. It reports how many rejected programs they catch."""
    from repairgym.envs import EnvConfig
    from repairgym.jobs.datasets.histories import assembly, synthesis
    from repairgym.jobs.evaluation.cached_policy import open_cached

    if endpoint is not None and model is None:
        raise InputError("--endpoint needs --model, the model's name there")
    env = EnvConfig(max_prompt_tokens=max_prompt_tokens, max_reply_tokens=max_reply_tokens)
    sandbox = options.sandbox_config(backend=backend, image=image, slots=slots)
    with assembly.updating(data, sandbox, address) as (folder, runner):
        annotator = None if model is None else open_cached(model, endpoint, concurrency, env, folder.path)
        synthesis.add_tests(folder, runner, annotator, per_problem, seed)


@app.command()
def add_feedback(
    data: Annotated[str, Argument(help="The folder that `tasks pairs` wrote or, with --out, tasks with references.")],
    model: Annotated[str, Option(help=options.SERVED_MODEL)],
    out: Annotated[Path | None, Option(help="Where to write the tasks, if they are not from `tasks pairs`.")] = None,
    limit: Annotated[int | None, Option(min=1, help="With --out, only this many tasks get feedback.")] = None,
    brief: Annotated[bool, Option("--brief", help="Ask for one sentence that names the change.")] = False,
    endpoint: options.Endpoint = None,
    concurrency: options.Concurrency = 8,
    max_prompt_tokens: options.PromptTokens = 4096,
    max_reply_tokens: options.ReplyTokens = 256,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """Add feedback to tasks. A model writes a correct and a wrong explanation of each bug."""
    from repairgym.envs import EnvConfig
    from repairgym.jobs.datasets.feedback import Annotator, with_feedback
    from repairgym.jobs.datasets.histories import assembly, feedback
    from repairgym.jobs.evaluation.cached_policy import open_cached
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.tasks import load_tasks, save_tasks

    env = EnvConfig(max_prompt_tokens=max_prompt_tokens, max_reply_tokens=max_reply_tokens)
    sandbox = options.sandbox_config(backend=backend, image=image, slots=slots)
    if out is None:
        if limit is not None or Path(data).expanduser().is_file():
            raise InputError("a file of tasks, and --limit, need --out, the file to which the tasks are written")
        with assembly.updating(Path(data), sandbox, address) as (folder, _):
            annotator = Annotator(open_cached(model, endpoint, concurrency, env, folder.path), brief)
            feedback.add_feedback(folder, annotator)
            say(annotator.summary())
        return
    options.refuse_to_overwrite(out, data)
    tasks = load_tasks(data)
    annotator = Annotator(open_cached(model, endpoint, concurrency, env, out.with_name(f".{out.name}.work")), brief)
    with open_grader(sandbox.model_copy(update={"max_timeouts": 1}), tasks[:limit], address) as grader:
        tasks[:limit] = with_feedback(tasks[:limit], annotator, grader)
    save_tasks(out, tasks)
    say(f"{annotator.summary()}\nWrote {out}: {len(tasks)} tasks")


def _project(folder: Path, setup: str | None, venv: Path | None, pytest_args: str | None) -> "Project":
    from repairgym.jobs.datasets.mining.project import Project
    from repairgym.tasks import Git

    with as_input_error("--pytest-args", ValueError):
        arguments = tuple(shlex.split(pytest_args or ""))
        if not all(each and each.isprintable() for each in arguments):
            raise ValueError("an argument is empty, or holds a tab or a line end")
    return Project(Git.at(folder), setup, venv, arguments)
