"""Imports go one way, and the light layers stay light."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ORDER = ["tasks", "sandbox", "rewards", "envs", "actors", "jobs"]


def imports(layer, pattern):
    texts = [path.read_text() for path in (ROOT / layer).rglob("*.py")]
    assert texts
    return {name for text in texts for name in re.findall(rf"^\s*(?:from|import) {pattern}", text, re.MULTILINE)}


@pytest.mark.parametrize("layer", [*ORDER, "cluster"])
def test_a_layer_imports_only_those_below(layer):
    below = ORDER[: ORDER.index(layer)] if layer in ORDER else []
    allowed = {layer, *below, *(["cluster"] if layer in ("actors", "jobs") else [])}
    assert imports(layer, r"repairgym\.(\w+)") <= allowed


def test_the_lower_layers_need_no_ray_and_the_lowest_no_torch():
    assert not any("ray" in imports(layer, r"(\w+)") for layer in ("tasks", "sandbox", "rewards"))
    assert not any({"torch", "transformers"} & imports(layer, r"(\w+)") for layer in ("tasks", "sandbox"))
