"""Loads tasks from wherever a user points."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydantic import ValidationError

from repairgym.common.errors import InputError
from repairgym.common.rows import Row, data_files, read_rows, write_rows
from repairgym.common.schema import explain
from repairgym.tasks.readers.defects4j import defects4j_tasks
from repairgym.tasks.readers.hub import hub_files
from repairgym.tasks.readers.humanevalfix import HumanEvalFixRow
from repairgym.tasks.readers.mbpp import MbppRow
from repairgym.tasks.readers.published import PublishedRow
from repairgym.tasks.readers.quixbugs import QuixBugsRow
from repairgym.tasks.readers.swebench import SweBenchRow
from repairgym.tasks.readers.trees import tree_tasks
from repairgym.tasks.task import Task

_PUBLISHED: tuple[type[PublishedRow], ...] = (HumanEvalFixRow, MbppRow, QuixBugsRow, SweBenchRow)
_MICRO_SIZE = 5000


def load_tasks(source: str | Path) -> list[Task]:
    """A file or folder, a Hugging Face data set, `defects4j:PROJECT[:BUGS]`, or `builtin:NAME`."""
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


def source_files(source: str, more_suffixes: tuple[str, ...] = ()) -> list[Path]:
    """A file, or the data files of a folder or a Hugging Face data set."""
    path, name = Path(source).expanduser(), source.partition(":")[0]
    if path.is_dir():
        return data_files(path, more_suffixes)
    is_hub_name = re.fullmatch(r"[\w-]+/[\w.-]+", name) and not re.search(r"\.(jsonl?|parquet|gz|[ct]sv)$", name)
    return hub_files(source) if is_hub_name and not path.exists() and not path.parent.exists() else [path]


def _as_row(task: Task) -> dict[str, object]:
    row = task.model_dump(exclude_defaults=True)
    tests = {"kind": task.tests.kind, **row["tests"]}
    return {"version": task.version, "id": task.id, "language": task.language, **row, "tests": tests}


def _read(source: str) -> Iterator[tuple[str, Task]]:
    tasks, files = _locate(source)
    yield from ((source, task) for task in tasks)
    for file in files:
        yield from ((row.place, _anchor(_task(row), file.parent)) for row in read_rows(file))


def _locate(source: str) -> tuple[Iterable[Task], list[Path]]:
    """Tasks that are made directly, and files that hold tasks."""
    path, (scheme, _, rest) = Path(source).expanduser(), source.partition(":")
    if scheme == "builtin":
        return _builtin(source), []
    if scheme == "defects4j":
        project, _, bugs = rest.partition(":")
        return defects4j_tasks(project, bugs.split(",") if bugs else []), []
    folder, language = (Path(scheme).expanduser(), rest) if rest in ("python", "java") else (path, None)
    if folder.is_dir():
        try:
            tasks = tree_tasks(folder)
        except ValueError as error:
            raise InputError(f"{folder}: {error}") from None
        if tasks or language is None:
            return [task for task in tasks if language in (None, task.language)], [] if tasks else data_files(folder)
    return [], source_files(source)


def _anchor(task: Task, folder: Path) -> Task:
    """A repository's paths are relative to the file that names them."""
    if (repository := task.repository) is None:
        return task

    def absolute(path: str | None) -> str | None:
        return path and os.path.abspath(folder / os.path.expanduser(path))

    paths = {"path": absolute(repository.path), "venv": absolute(repository.venv)}
    repository = repository.model_copy(update={**paths, "mounts": tuple(map(absolute, repository.mounts))})
    return task.model_copy(update={"repository": repository})


def _builtin(source: str) -> list[Task]:
    from repairgym.tasks.suites.micro import micro_tasks, spaced
    from repairgym.tasks.suites.micro_feedback import feedback_tasks
    from repairgym.tasks.suites.programs import program_tasks

    match source.split(":")[1:]:
        case ["programs"]:
            return program_tasks()
        case ["micro" | "micro-spaced" | "micro-feedback" as name, *numbers] if len(numbers) <= 2 and all(
            map(str.isdecimal, numbers)
        ):
            make = feedback_tasks if name == "micro-feedback" else micro_tasks
            tasks = make(*[int(number) for number in numbers] or [_MICRO_SIZE])
            return [spaced(task) for task in tasks] if name == "micro-spaced" else tasks
    raise InputError(f"there is no {source}; choose builtin:programs or builtin:micro[-spaced|-feedback][:SIZE[:SEED]]")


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
