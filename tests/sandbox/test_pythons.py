"""The sandbox runs, and builds C extensions, with a Python from pyenv, uv or conda."""

from threading import Event

import pytest

from repairgym.sandbox import LocalGrader
from repairgym.sandbox.containers import bubblewrap
from repairgym.sandbox.containers.command import ROOT
from repairgym.sandbox.containers.container import ContainerSpec
from repairgym.sandbox.environments import preparation
from repairgym.sandbox.environments.prepared import host_mounts
from repairgym.tasks import Repository
from support import grade, stdio_task

MODULE = """#include <Python.h>
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast"};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
BUILD = """include=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')
gcc -shared -fPIC -I "$include" fast.c -o fast.so
python3 -c 'import fast; open("built", "w").write(fast.__name__)'
"""


def test_tests_run_with_a_python_that_was_built_for_old_systems(monkeypatch):
    source = bubblewrap.guest_source
    monkeypatch.setattr(
        bubblewrap, "guest_source", lambda name: f"import os\nvars(os).pop('memfd_create', 0)\n{source(name)}"
    )
    with LocalGrader() as grader:
        assert grade(grader, stdio_task("print(input())", ("1", "1"))).status == "passed"


def test_an_extension_builds_against_our_python(tmp_path):
    (tmp_path / "fast.c").write_text(MODULE)
    preparation.run(BUILD, None, ContainerSpec(), {ROOT: tmp_path}, Event())
    assert (tmp_path / "built").read_text() == "fast"


@pytest.mark.parametrize("folder", ["include", "lib", "compiler_compat"])
def test_a_virtual_environment_brings_what_its_python_builds_with_and_nothing_else_beside_it(tmp_path, folder):
    for name in ("bin", folder, "private"):
        (tmp_path / "prefix" / name).mkdir(parents=True)
    (tmp_path / "prefix/bin/python").touch()
    (tmp_path / "venv/bin").mkdir(parents=True)
    (tmp_path / "venv/bin/python").symlink_to(tmp_path / "prefix/bin/python")
    spec = host_mounts(ContainerSpec(), Repository(venv=str(tmp_path / "venv")))
    preparation.run(f"ls {tmp_path}/prefix > seen", None, spec, {ROOT: tmp_path}, Event())
    assert set((tmp_path / "seen").read_text().split()) == {"bin", folder}
