"""Loads tasks from wherever a user points."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from repairgym.common import InputError, Row, as_input_error, data_files, read_rows, write_rows
from repairgym.common.schema import validating
from repairgym.tasks.readers.contests import apps_folders, apps_task
from repairgym.tasks.readers.defects4j import defects4j_tasks
from repairgym.tasks.readers.formats import task_from_fields
from repairgym.tasks.readers.harbor import harbor_folders, harbor_task
from repairgym.tasks.readers.row import Unusable
from repairgym.tasks.readers.trees import tree_tasks
from repairgym.tasks.task import IN_JOB, HarborTests, Task

_MICRO_SIZE = 5000
_log = logging.getLogger(__name__)


def load_tasks(source: str | Path) -> list[Task]:
    """Loads the tasks of a file or folder, a Hugging Face data set, `defects4j:PROJECT[:BUGS]` or `builtin:NAME`."""
    tasks: dict[str, Task] = {}
    unusable, caveats = defaultdict(list), defaultdict(list)
    for place, read in _entries(str(source)):
        try:
            with as_input_error(place, ValueError, OSError), validating(place):
                task = read()
        except Unusable as reason:
            unusable[str(reason)].append(place)
            continue
        if task.id in tasks:
            raise InputError(f"{place}: id: {task.id!r} is the id of an earlier task too")
        tasks[task.id] = task
        caveats[task.caveat].append(task.id)
    for why, places in unusable.items():
        _log.warning(f"{len(places)} tasks are left out, because {why}. The first is {places[0]}")
    for caveat, ids in caveats.items():
        if caveat is not None:
            _log.warning(f"Expected to fail in the sandbox ({caveat}): {', '.join(ids)}")
    if not tasks:
        raise InputError(f"there are no tasks in {source}" + "".join(f"; {why}" for why in unusable))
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
    row |= {"date": task.date.isoformat()} if task.date else {}
    tests = {"kind": task.tests.kind, **row["tests"]}
    return {"version": task.version, "id": task.id, "language": task.language, **row, "tests": tests}


def _entries(source: str) -> Iterator[tuple[str, Callable[[], Task]]]:
    """The place of each task, for messages, and a function that reads it."""
    root = Path(source).expanduser()
    for find_folders, read in ((harbor_folders, harbor_task), (apps_folders, apps_task)):
        if root.is_dir() and (folders := find_folders(root)):
            return ((str(folder), partial(read, folder)) for folder in folders)
    if (tasks := _made_directly(source)) is not None:
        return ((source, partial(lambda task: task, task)) for task in tasks)
    files = source_files(source)
    return ((row.place, partial(_stored_task, row, file.parent)) for file in files for row in read_rows(file))


def _made_directly(source: str) -> Iterable[Task] | None:
    """The tasks of a generator, of Defects4J or of a source tree. It is None for a source that has rows to read."""
    scheme, _, rest = source.partition(":")
    if scheme == "builtin":
        return _builtin(source)
    if scheme == "defects4j":
        project, _, bugs = rest.partition(":")
        return defects4j_tasks(project, bugs.split(",") if bugs else [])
    name, language = (scheme, rest) if rest in ("python", "java") else (source, None)
    folder = Path(name).expanduser()
    with as_input_error(str(folder), ValueError):
        tasks = tree_tasks(folder) if folder.is_dir() else []
    return [task for task in tasks if language in (None, task.language)] if tasks else None


def _stored_task(row: Row, folder: Path) -> Task:
    """Reads a row. Its paths are relative to the folder of its file, and are made absolute."""

    def change(path: str) -> str:
        return path if path.startswith(IN_JOB) else os.path.abspath(folder / os.path.expanduser(path))

    task = task_from_fields(row.fields)
    repository = task.repository
    if repository is None:
        return task
    paths = {"path": repository.path, "venv": repository.venv, "dockerfile": repository.dockerfile}
    single = {name: change(path) for name, path in paths.items() if path}
    mounts = {"mounts": repository.mounts, "setup_mounts": repository.setup_mounts}
    lists = {name: tuple(map(change, own)) for name, own in mounts.items()}
    tests = task.tests
    if isinstance(tests, HarborTests):
        tests = tests.model_copy(update={"folder": change(tests.folder)})
    return task.model_copy(update={"repository": repository.model_copy(update={**single, **lists}), "tests": tests})


def _builtin(source: str) -> list[Task]:
    from repairgym.tasks.suites.micro import feedback_tasks, micro_tasks, spaced
    from repairgym.tasks.suites.modules import module_tasks
    from repairgym.tasks.suites.programs import program_tasks
    from repairgym.tasks.suites.projects import project_tasks

    generators: dict[str, Callable[..., list[Task]]] = {
        "micro": micro_tasks,
        "micro-spaced": lambda *numbers: list(map(spaced, micro_tasks(*numbers))),
        "micro-feedback": feedback_tasks,
        "micro-module": module_tasks,
        "micro-project": project_tasks,
    }
    match source.split(":")[1:]:
        case ["programs"]:
            return program_tasks()
        case [name, *numbers] if name in generators and len(numbers) <= 2 and all(map(str.isdecimal, numbers)):
            return generators[name](*[int(number) for number in numbers] or [_MICRO_SIZE])
    known = "builtin:programs or builtin:micro[-spaced|-feedback|-module|-project][:SIZE[:SEED]]"
    raise InputError(f"there is no {source}; choose {known}")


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
