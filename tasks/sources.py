"""Loads tasks from wherever a user points."""

import os
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from repairgym.common import InputError, Row, as_input_error, data_files, read_rows, write_rows
from repairgym.common.schema import validating
from repairgym.tasks.readers.defects4j import defects4j_tasks
from repairgym.tasks.readers.published import task_from_fields
from repairgym.tasks.readers.trees import tree_tasks
from repairgym.tasks.task import Task

_MICRO_SIZE = 5000


def load_tasks(source: str | Path) -> list[Task]:
    """Loads the tasks of a file or folder, a Hugging Face data set, `defects4j:PROJECT[:BUGS]` or `builtin:NAME`."""
    tasks: dict[str, Task] = {}
    generated, files = _locate(str(source))
    stored = ((row.place, _resolve_paths(_task(row), file.parent)) for file in files for row in read_rows(file))
    for place, task in chain(((str(source), task) for task in generated), stored):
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
    return _hub_files(source) if is_hub_name and not path.exists() and not path.parent.exists() else [path]


def _as_row(task: Task) -> dict[str, object]:
    row = task.model_dump(exclude_defaults=True)
    tests = {"kind": task.tests.kind, **row["tests"]}
    return {"version": task.version, "id": task.id, "language": task.language, **row, "tests": tests}


def _locate(source: str) -> tuple[Iterable[Task], list[Path]]:
    """Resolves a source to the tasks that are made directly, and the files from which the others are read."""
    path, (scheme, _, rest) = Path(source).expanduser(), source.partition(":")
    if scheme == "builtin":
        return _builtin(source), []
    if scheme == "defects4j":
        project, _, bugs = rest.partition(":")
        return defects4j_tasks(project, bugs.split(",") if bugs else []), []
    folder, language = (Path(scheme).expanduser(), rest) if rest in ("python", "java") else (path, None)
    if folder.is_dir():
        with as_input_error(str(folder), ValueError):
            tasks = tree_tasks(folder)
        if tasks or language is None:
            return [task for task in tasks if language in (None, task.language)], [] if tasks else data_files(folder)
    return [], source_files(source)


def _resolve_paths(task: Task, folder: Path) -> Task:
    """Makes a repository's paths absolute. They are relative to the folder of the file that names them."""
    if (repository := task.repository) is None:
        return task

    def absolute(path: str | None) -> str | None:
        return path and os.path.abspath(folder / os.path.expanduser(path))

    paths = {"path": absolute(repository.path), "venv": absolute(repository.venv)}
    repository = repository.model_copy(update={**paths, "mounts": tuple(map(absolute, repository.mounts))})
    return task.model_copy(update={"repository": repository})


def _builtin(source: str) -> list[Task]:
    from repairgym.tasks.suites.micro import feedback_tasks, micro_tasks, spaced
    from repairgym.tasks.suites.programs import program_tasks
    from repairgym.tasks.suites.projects import project_tasks

    match source.split(":")[1:]:
        case ["programs"]:
            return program_tasks()
        case ["micro" | "micro-spaced" | "micro-feedback" | "micro-project" as name, *numbers]:
            if len(numbers) <= 2 and all(map(str.isdecimal, numbers)):
                make = {"micro-feedback": feedback_tasks, "micro-project": project_tasks}.get(name, micro_tasks)
                tasks = make(*[int(number) for number in numbers] or [_MICRO_SIZE])
                return [spaced(task) for task in tasks] if name == "micro-spaced" else tasks
    known = "builtin:programs or builtin:micro[-spaced|-feedback|-project][:SIZE[:SEED]]"
    raise InputError(f"there is no {source}; choose {known}")


def _task(row: Row) -> Task:
    with as_input_error(row.place, ValueError), validating(row.place):
        return task_from_fields(row.non_null)


def _hub_files(source: str) -> list[Path]:
    """Downloads a data set, named as `owner/name` and any words that its files' paths must hold: `:python:test`.

    Without a word that names a split, `test` is taken where there is one.
    """
    from huggingface_hub import snapshot_download

    name, *words = source.split(":")
    patterns = [f"*{words[0] if words else ''}*{suffix}" for suffix in (".parquet", ".jsonl", ".jsonl.gz")]
    try:
        root = Path(snapshot_download(name, repo_type="dataset", allow_patterns=patterns))
    except Exception as error:  # The client's errors have no common base.
        reason = str(error).partition("\n")[0]
        raise InputError(f"{name} is not a file or folder, and cannot be fetched from Hugging Face: {reason}") from None
    labelled = {path: set(re.split(r"[/.-]", str(path.relative_to(root)))) for path in data_files(root)}
    chosen = [path for path, labels in labelled.items() if labels.issuperset(words)]
    chosen = [path for path in chosen if "test" in labelled[path]] or chosen
    return [path for path in chosen if path.suffix == ".parquet"] or chosen
