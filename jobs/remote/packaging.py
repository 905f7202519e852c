"""Packs a recipe with the files that it names, as a Ray job's working directory."""

import ast
import hashlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from repairgym.actors import resolve_model_path
from repairgym.common import InputError, as_input_error
from repairgym.jobs.console import say
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.remote.repositories import carry_repositories
from repairgym.jobs.store import migrations
from repairgym.tasks import load_tasks, parse_module, save_tasks

RECIPE_FILE = "carried/recipe.yaml"
MAX_BYTES = 500 << 20
"""Ray's limit on the size of a working directory."""
_CODE_KEYS = ("function", "entry_point", "advantage", "policy_loss")
_MODEL_KEYS = ("model", "sequence", "line")


def pack(recipe: Recipe, includes: Sequence[Path], folder: Path) -> None:
    """Fills `folder`. Files are named after their content, so the same command resumes a run unless they changed."""
    data = recipe.model_dump(mode="json", exclude_unset=True)  # A run that resumes has defaults of its own.
    data.get("cluster", {}).pop("address", None)
    (folder / "carried").mkdir()
    tasks, benchmarks = data["tasks"], data["tasks"].get("benchmarks", {})
    training = [(tasks, "train")] if isinstance(tasks["train"], str) else [(each, "source") for each in tasks["train"]]
    evaluated = [(tasks, "held_out"), (tasks, "validation"), *((benchmarks, name) for name in benchmarks)]
    for holder, key in [*training, *evaluated]:
        if isinstance(source := holder.get(key), str) and _is_local(source):
            holder[key] = _pack_tasks(source, folder)
    for section in _sections(data):
        if section.get("file"):
            section["file"] = _pack_file(Path(section["file"]).expanduser(), folder)
        for key in _CODE_KEYS:
            _pack_module(str(section.get(key)).rpartition(":")[0], folder)
        for key in _MODEL_KEYS:
            model = section.get(key)
            if isinstance(model, str) and model not in recipe.named_stages and Path(model).expanduser().is_dir():
                section[key] = resolve_model_path(model)
                say(f"Models are not carried: the cluster's nodes must see {section[key]}")
    if (agent := recipe.env.agent) is not None:
        for reference in (*agent.tools, agent.external or ""):
            _pack_module(reference.rpartition(":")[0], folder)
    for path in includes:
        if path.is_absolute() or ".." in path.parts or not path.exists():
            raise InputError(f"--include takes a file or folder inside the working directory, and {path} is none")
        _copy(path, folder / path)
    (folder / RECIPE_FILE).write_text(yaml.safe_dump(data, sort_keys=False))
    if (size := sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())) > MAX_BYTES:
        raise InputError(f"the job would carry {size >> 20} MB, and Ray takes {MAX_BYTES >> 20}; use `ray job submit`")


def _is_local(source: str) -> bool:
    """Whether a source of tasks is on this machine. The cluster must find any other for itself."""
    return any(Path(each).expanduser().exists() for each in (source, source.partition(":")[0]))


def _sections(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict):
        yield data
        data = [value for key, value in data.items() if key != "benchmarks"]
    for item in data if isinstance(data, list) else ():
        yield from _sections(item)


def _pack_tasks(source: str, folder: Path) -> str:
    """Packs tasks as one file. They are loaded on this machine, so that a bad file is reported before submitting."""
    tasks = load_tasks(source)
    plain = folder / "tasks.jsonl"
    save_tasks(plain, map(migrations.without_later_fields, tasks))
    name = _pack_file(plain, folder)
    plain.unlink()
    save_tasks(folder / name, carry_repositories(tasks, folder))
    return name


def _pack_file(path: Path, folder: Path) -> str:
    with as_input_error(f"cannot read {path}", OSError), path.open("rb") as file:
        name = f"carried/{hashlib.file_digest(file, 'sha256').hexdigest()[:12]}-{path.name}"
    shutil.copyfile(path, folder / name)
    return name


def _pack_module(module: str, folder: Path) -> None:
    """Packs a module if it is in the working directory, along with the modules there that it imports."""
    if not (name := module.partition(".")[0]):
        return
    path = Path(f"{name}.py") if Path(f"{name}.py").is_file() else Path(name)
    sources = [path] if path.suffix == ".py" else sorted(path.rglob("*.py"))
    if not sources or (folder / path).exists():
        return
    _copy(path, folder / path)
    for source in sources:
        with as_input_error(f"cannot read the code {source}", SyntaxError, ValueError):
            nodes = list(ast.walk(parse_module(source.read_bytes())))
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    _pack_module(alias.name, folder)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                _pack_module(node.module, folder)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__", ".*"), dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)
