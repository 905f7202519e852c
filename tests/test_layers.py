"""The source keeps its shape: small folders, and a stated purpose for every module and class.

The order of its layers is in pyproject.toml, where import-linter checks it.
"""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = ["common", "tasks", "sandbox", "rewards", "envs", "cluster", "actors", "jobs"]


def modules(layer):
    return sorted((ROOT / layer).rglob("*.py"))


@pytest.mark.parametrize("layer", LAYERS)
def test_no_folder_has_more_than_fifteen_loose_modules(layer):
    counts = Counter(path.parent.relative_to(ROOT) for path in modules(layer) if path.name != "__init__.py")
    assert counts and {folder: count for folder, count in counts.items() if count > 15} == {}


def test_at_most_three_parts_of_jobs_lie_loose():
    assert len([path for path in (ROOT / "jobs").glob("*.py") if path.name != "__init__.py"]) <= 3


@pytest.mark.parametrize("layer", LAYERS)
def test_every_module_and_class_says_what_it_is_for(layer):
    trees = {path.relative_to(ROOT): ast.parse(path.read_text()) for path in modules(layer)}
    nodes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree)]
    described = ((path, node) for path, node in nodes if isinstance(node, ast.Module | ast.ClassDef))
    assert [f"{path} {getattr(node, 'name', '')}" for path, node in described if not ast.get_docstring(node)] == []


def test_type_checkers_find_every_layer():
    linked = {
        path.name for path in (ROOT / ".typing/repairgym").iterdir() if path.resolve() == ROOT.resolve() / path.name
    }
    assert linked >= {*LAYERS, "__init__.py"}
