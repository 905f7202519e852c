"""Loads tasks from wherever a user points."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import ValidationError

from repairgym.tasks.errors import InputError
from repairgym.tasks.readers.humanevalfix import HumanEvalFixRow
from repairgym.tasks.readers.mbpp import MbppRow
from repairgym.tasks.readers.published import PublishedRow
from repairgym.tasks.readers.quixbugs import QuixBugsRow
from repairgym.tasks.rows import Row, read_rows, write_rows
from repairgym.tasks.schema import explain
from repairgym.tasks.task import Task

_PUBLISHED: tuple[type[PublishedRow], ...] = (HumanEvalFixRow, MbppRow, QuixBugsRow)
_MICRO_SIZE = 5000


def load_tasks(source: str | Path) -> list[Task]:
    """A file of tasks or a published benchmark, `builtin:programs`, or `builtin:micro[:SIZE[:SEED]]`."""
    tasks: dict[str, Task] = {}
    for place, task in _read(str(source)):
        if task.id in tasks:
            raise InputError(f"{place}: id: {task.id!r} is the id of an earlier task too")
        tasks[task.id] = task
    if not tasks:
        raise InputError(f"there are no tasks in {source}")
    return list(tasks.values())


def save_tasks(path: Path, tasks: Iterable[Task]) -> None:
    write_rows(path, (_as_row(task) for task in tasks))


def _as_row(task: Task) -> dict[str, object]:
    row = task.model_dump(mode="json", exclude_defaults=True)
    tests = {"kind": task.tests.kind, **row["tests"]}
    return {"version": task.version, "id": task.id, "language": task.language, **row, "tests": tests}


def _read(source: str) -> Iterator[tuple[str, Task]]:
    if source.startswith("builtin:"):
        yield from ((source, task) for task in _builtin(source))
    else:
        yield from ((row.place, _task(row)) for row in read_rows(Path(source).expanduser()))


def _builtin(source: str) -> list[Task]:
    from repairgym.tasks.suites.micro import micro_tasks
    from repairgym.tasks.suites.programs import program_tasks

    match source.split(":")[1:]:
        case ["programs"]:
            return program_tasks()
        case ["micro", *numbers] if len(numbers) <= 2 and all(number.isdecimal() for number in numbers):
            return micro_tasks(*map(int, numbers or [_MICRO_SIZE]))
    raise InputError(f"there is no {source}; choose builtin:programs or builtin:micro[:SIZE[:SEED]]")


def _task(row: Row) -> Task:
    # Tables fill a column that a record lacks with null.
    fields = {name: value for name, value in row.fields.items() if value is not None}
    try:
        reader = _reader_for(fields.keys())
        return Task.model_validate(fields) if reader is None else reader.model_validate(fields).task()
    except ValidationError as error:
        raise InputError(f"{row.place}: {explain(error)}") from None
    except ValueError as error:
        raise InputError(f"{row.place}: {error}") from None


def _reader_for(columns: Iterable[str]) -> type[PublishedRow] | None:
    """The benchmark most of whose columns are there, so that a row that lacks one is told which."""

    def share(reader: type[PublishedRow]) -> float:
        required = {field.alias or name for name, field in reader.model_fields.items() if field.is_required()}
        return len(required.intersection(columns)) / len(required)

    best = max(_PUBLISHED, key=share)
    return best if "files" not in columns and share(best) > 0.5 else None
