"""Imports go one way, between the layers and between the folders of `jobs`, and the light layers stay light."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ORDER = ["common", "tasks", "sandbox", "rewards", "envs", "actors", "jobs"]
JOBS_ORDER = [
    "console",
    "recipes",
    "store",
    "resources",
    "evaluation",
    "training",
    "datasets",
    "fixing",
    "api",
    "remote",
    "report",
    "gym",
    "scripting",
    "cli",
]


def sources(place):
    paths = list((ROOT / place).rglob("*.py")) or [ROOT / f"{place}.py"]
    return {path: path.read_text() for path in paths}


def imports(place, pattern):
    texts = sources(place).values()
    return {name for text in texts for name in re.findall(rf"^\s*(?:from|import) {pattern}", text, re.MULTILINE)}


@pytest.mark.parametrize("layer", [*ORDER, "cluster"])
def test_a_layer_imports_only_those_below(layer):
    below = ORDER[: ORDER.index(layer)] if layer in ORDER else []
    allowed = {layer, *below, *(["cluster"] if layer in ("actors", "jobs") else [])}
    assert imports(layer, r"repairgym\.(\w+)") <= allowed


@pytest.mark.parametrize("part", JOBS_ORDER)
def test_a_part_of_jobs_imports_only_those_before_it(part):
    assert imports(f"jobs/{part}", r"repairgym\.jobs(?:\.| import )(\w+)") <= set(
        JOBS_ORDER[: JOBS_ORDER.index(part) + 1]
    )


def test_every_part_of_jobs_is_in_that_order_and_at_most_three_lie_loose():
    parts = {path.relative_to(ROOT / "jobs").parts[0] for path in sources("jobs")} - {"__init__.py"}
    assert {part.removesuffix(".py") for part in parts} == set(JOBS_ORDER)
    assert sum(part.endswith(".py") for part in parts) <= 3


def test_the_lower_layers_need_no_ray_and_the_lowest_no_torch():
    assert not any("ray" in imports(layer, r"(\w+)") for layer in ("common", "tasks", "sandbox", "rewards"))
    assert not any({"torch", "transformers"} & imports(layer, r"(\w+)") for layer in ("common", "tasks", "sandbox"))


@pytest.mark.parametrize("layer", [*ORDER, "cluster"])
def test_every_module_and_class_says_what_it_is_for(layer):
    trees = {path.relative_to(ROOT): ast.parse(text) for path, text in sources(layer).items()}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    described = ((path, node) for path, node in nodes if isinstance(node, ast.Module | ast.ClassDef))
    assert [f"{path} {getattr(node, 'name', '')}" for path, node in described if not ast.get_docstring(node)] == []


def test_type_checkers_find_every_layer():
    linked = {
        path.name for path in (ROOT / ".typing/repairgym").iterdir() if path.resolve() == ROOT.resolve() / path.name
    }
    assert linked >= {*ORDER, "cluster", "__init__.py"}


@pytest.mark.parametrize("layer", [*ORDER, "cluster"])
def test_no_folder_has_more_than_fifteen_loose_modules(layer):
    counts = Counter(path.parent.relative_to(ROOT) for path in sources(layer) if path.name != "__init__.py")
    assert {folder: count for folder, count in counts.items() if count > 15} == {}
