"""`tasks`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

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
from repairgym.tasks.errors import InfrastructureError, InputError

app = Typer(help="Make, check and convert tasks.", no_args_is_help=True)
Out = Annotated[Path, Option(help="Where to write the tasks.")]


@app.command()
def check(
    tasks: Tasks,
    out: Annotated[Path | None, Option(help="Where to write the sound tasks.")] = None,
    max_timeouts: MaxTimeouts = None,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Check, twice over, that each bug fails and each reference passes. Lists the tasks that are flaky or broken."""
    from repairgym.jobs.console import progress, say
    from repairgym.jobs.grade import describe
    from repairgym.jobs.graders import open_grader
    from repairgym.tasks.check import check_tasks
    from repairgym.tasks.sources import load_tasks, save_tasks

    refuse_to_overwrite(out, tasks)
    loaded, checks = load_tasks(tasks), []
    config = sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=max_timeouts, cache_size=0)
    with open_grader(config, loaded, address) as grader, progress("checking", len(loaded)) as advance:
        for each in check_tasks(loaded, grader):
            checks.append(each)
            advance("")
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
def inject(
    programs: Annotated[str, Argument(help="Correct Python programs with tests: tasks, or a benchmark such as MBPP.")],
    out: Out,
    per_program: Annotated[int, Option(min=1, help="The most tasks from one program.")] = 4,
    seed: int = 0,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Make repair tasks by small mutations that the tests catch."""
    from repairgym.jobs.console import say
    from repairgym.jobs.graders import open_grader
    from repairgym.tasks.inject import inject_bugs
    from repairgym.tasks.sources import load_tasks, save_tasks

    refuse_to_overwrite(out, programs)
    correct = load_tasks(programs)
    config = sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=1)
    with open_grader(config, correct, address) as grader:
        injection = inject_bugs(correct, grader, per_program, seed)
    if not injection.tasks:
        raise InputError(f"made {injection.describe()}")
    save_tasks(out, injection.tasks)
    say(f"Wrote {out}: {injection.describe()}")


app.command()(histories.pairs)
app.command()(histories.add_tests)
app.command()(histories.add_feedback)
