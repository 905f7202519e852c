"""The architecture page's way through the code names things that are there."""

import importlib
import re
from operator import attrgetter
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/architecture.md").read_text()


def test_each_step_names_a_function_of_its_file():
    steps = re.findall(r"(?m)^\| (\d+) \| `(.+?)\.py` \| `(.+?)` \|", PAGE)
    assert steps and [int(number) for number, _, _ in steps] == list(range(1, len(steps) + 1))
    for _, path, name in steps:
        module = importlib.import_module(f"repairgym.{path.replace('/', '.')}")
        assert attrgetter(name)(module).__module__ == module.__name__


def test_each_file_and_folder_of_the_source_exists():
    paths = re.findall(r"`((?:actors|cluster|envs|jobs|rewards|sandbox|tasks|tests|tools)/[a-z_/.]*)`", PAGE)
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []
