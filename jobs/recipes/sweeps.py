"""Expands a recipe into one for each combination of some settings' values."""

import json
import re
from collections.abc import Sequence
from itertools import product

from repairgym.common import InputError
from repairgym.common.yaml_text import parse_yaml
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.recipes.schema import Recipe

_WAIT = "cluster.wait_seconds"


def sweep(source: str, overrides: Sequence[str], axes: Sequence[str]) -> list[Recipe]:
    """Each axis is `key=value,value`. A run's folder is under `run_dir`, with a level for each axis and seeds last.

    Every recipe is validated here, so that a mistake in one is reported before any of them runs.
    """
    if not axes:
        return [load_recipe(source, overrides)]
    values = dict(sorted(map(_read_axis, axes), key=lambda axis: axis[0] == "seed"))
    if len(values) < len(axes):
        raise InputError("--sweep names one setting twice; give all its values at once, as in seed=0,1,2")
    recipes: dict[str, Recipe] = {}
    for chosen in product(*values.values()):
        settings = dict(zip(values, chosen, strict=True))
        own = [*overrides, *(f"{key}={json.dumps(value, default=str)}" for key, value in settings.items())]
        levels = (f"{key}={_folder_name(value)}" for key, value in settings.items())
        if (folder := "/".join([str(load_recipe(source, own).run_dir).rstrip("/"), *levels])) in recipes:
            raise InputError(f"two runs of the sweep would share the folder {folder}")
        recipes[folder] = load_recipe(source, [*own, f"run_dir={folder}"])
    return list(recipes.values())


def queued(recipe: Recipe) -> Recipe:
    """The recipe as one of many jobs, which wait for their turn unless it says how long to wait."""
    return recipe if recipe.is_set(_WAIT) else recipe.with_settings({_WAIT: 7 * 24 * 3600})


def _read_axis(axis: str) -> tuple[str, list[object]]:
    key, _, text = axis.partition("=")
    if not (key and text.strip()) or key == "run_dir":
        raise InputError(f"--sweep takes a setting other than run_dir and its values, as in seed=0,1,2; got {axis!r}")
    return key, list(parse_yaml(f"[{text}]", f"--sweep {axis}"))


def _folder_name(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return re.sub(r"[^\w.+-]+", "_", text).strip("_")[-100:]
