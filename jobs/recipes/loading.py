"""Reads a recipe, by shipped name or path, with `key=value` overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from repairgym.common import InputError
from repairgym.common.schema import Record, suggest, validating
from repairgym.common.yaml_text import MAX_BYTES, parse_yaml
from repairgym.jobs.recipes.schema import Recipe

SHIPPED = Path(__file__).parent
_Config = TypeVar("_Config", bound=Record)


def shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Loads and validates a recipe. An override addresses a stage or a reward by name: `stages.ppo.lr=1e-5`."""
    path = Path(source)
    is_shipped = not path.is_file()
    if is_shipped:
        if str(source) not in shipped_recipes():
            raise InputError(f"there is no recipe or file {source}; {suggest(str(source), shipped_recipes())}")
        path = SHIPPED / f"{source}.yaml"
    with path.open("rb") as file:
        data = parse_yaml(file.read(MAX_BYTES + 1), str(source))
    if not isinstance(data, dict):
        raise InputError(f"{source}: expected keys and values, such as `model: NAME`")
    data.setdefault("run_dir", f"runs/{path.stem}")
    if is_shipped:
        data["shipped"] = str(source)
    return overridden(Recipe, data, overrides, str(source))


def overridden(kind: type[_Config], data: dict[str, Any], overrides: Sequence[str], source: str) -> _Config:
    for override in overrides:
        _override(data, override)
    with validating(source):
        return kind.model_validate(data)


def _override(data: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"expected key=value, got {override!r}")
    *parents, last = key.split(".")
    node: Any = data
    for part in parents:
        slot = _slot(node, part, key)
        if isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]
    node[_slot(node, last, key)] = text if key == "run_dir" else parse_yaml(text, override)


def _slot(node: Any, part: str, key: str) -> str | int:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise InputError(f"{key}: {node!r} is a single value, with no {part!r} in it")
    if part.isdecimal() and int(part) < len(node):
        return int(part)
    names = [str(item.get("name") or item.get("kind")) if isinstance(item, dict) else "" for item in node]
    if part not in names:
        raise InputError(f"{key}: there is no {part!r}; {suggest(part, names)}")
    return names.index(part)
