"""Every help screen is complete, `--help` imports nothing heavy, and `--version` works."""

import os
import subprocess
from importlib.metadata import version

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from repairgym.jobs.cli.main import app
from support import COMMAND


def visible_commands(command, path=()):
    yield pytest.param(path, command, id=" ".join(["repairgym", *path]))
    for name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from visible_commands(inner, (*path, name))


@pytest.mark.parametrize(("path", "command"), list(visible_commands(get_command(app))))
def test_every_option_has_help_and_no_summary_is_cut_off(path, command):
    assert command.help
    assert [each.name for each in command.params if not each.help] == []
    result = CliRunner().invoke(app, [*path, "--help"], terminal_width=78)  # Click leaves 2 of 80 columns free.
    assert result.exit_code == 0
    assert "..." not in result.output.partition("\nCommands:\n")[2]


def test_help_imports_nothing_heavy():
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    result = subprocess.run([*COMMAND, "--help"], env=env, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"pydantic", "numpy", "ray", "torch", "importlib.metadata"}


def test_version_is_that_of_the_installed_package():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"repairgym {version('repairgym')}\n")
