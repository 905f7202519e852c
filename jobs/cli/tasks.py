"""`tasks`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from repairgym.jobs.cli.options import Backend, Image, Slots, open_grader

app = Typer(help="Make and check tasks.", no_args_is_help=True)


@app.command()
def inject(
    programs: Annotated[str, Argument(help="Correct Python programs with tests: tasks, or a benchmark such as MBPP.")],
    out: Annotated[Path, Option(help="Where to write the tasks.")],
    per_program: Annotated[int, Option(min=1, help="The most tasks from one program.")] = 4,
    seed: int = 0,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
) -> None:
    """Make repair tasks by small mutations that the tests catch."""
    from repairgym.jobs.console import say
    from repairgym.tasks.errors import InputError
    from repairgym.tasks.inject import inject_bugs
    from repairgym.tasks.sources import load_tasks, save_tasks

    correct = load_tasks(programs)
    with open_grader(backend=backend, image=image, slots=slots, max_timeouts=1) as grader:
        injection = inject_bugs(correct, grader, per_program, seed)
    if not injection.tasks:
        raise InputError(f"made {injection.describe()}")
    save_tasks(out, injection.tasks)
    say(f"Wrote {out}: {injection.describe()}")
