"""What a project declares that its tests need."""

import pytest

from repairgym.tasks.projects.dependencies import declared_requirements

PYPROJECT = """[project]
name = "My_Shop"
dependencies = ["attrs>=23"]
[project.optional-dependencies]
docs = ["sphinx"]
tests = ["my-shop[docs]", "mock"]
[dependency-groups]
dev = ["ruff", {include-group = "tests"}]
"""


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": PYPROJECT},
        {"setup.cfg": "[options]\ninstall_requires =\n  attrs>=23\n[options.extras_require]\ntest = mock\ndoc = x\n"},
        {"setup.py": "EXTRAS = {'testing': ['mock']}\nsetup(install_requires=['attrs>=23'], extras_require=EXTRAS)"},
        {"requirements.txt": "-e .\r\nattrs>=23 \\\r\n  --hash=sha256:00\r\n", "test-requirements.txt": "mock # why"},
        {"requirements/test.txt": "\ufeff-r ../pins.in\nmock", "pins.in": "attrs>=23\n-r pins.in"},
        {"tests/requirements.txt": "attrs>=23\nmock".encode("utf-16").decode("utf-8", "surrogateescape")},
    ],
)
def test_each_usual_place_is_read(files):
    assert declared_requirements({**files, "docs/requirements.txt": "furo"}) == ("attrs>=23", "mock", "pytest")


def test_of_the_developers_tools_only_plugins_are_taken_and_pytest_alone_needs_no_environment():
    assert declared_requirements({"requirements-dev.txt": "ruff\npytest-mock"}) == ("pytest", "pytest-mock")
    assert declared_requirements({"requirements-dev.txt": "ruff\npytest>=7", "pyproject.toml": "[broken"}) == ()


POETRY = """[tool.poetry.dependencies]
python = "^3.9"
attrs = "^23.1"
tiny = {version = "^0.2.3", extras = ["fast"], python = "<3.12"}
extra = {version = "*", optional = true}
own = {path = "../own"}
[tool.poetry.group.dev.dependencies]
PyYAML = "~5.3"
ruff = "*"
pytest-cov = "~2.1"
"""


def test_poetrys_tables_with_the_versions_of_a_lock_file_and_the_tools_that_tests_import():
    files = {"pyproject.toml": POETRY, "tests/test_a.py": "import yaml\n"}
    others = ("pytest", "pytest-cov<2.2,>=2.1", 'tiny[fast]<0.3,>=0.2.3; python_version < "3.12"')
    assert declared_requirements(files) == ("PyYAML", "attrs<24,>=23.1", *others)
    lock = '[[package]]\nname = "Attrs"\nversion = "23.2.0"\n[[package]]\nname = "pytest-cov"\nversion = "2.1.0"\n'
    assert declared_requirements(files | {"poetry.lock": lock}) == ("PyYAML", "attrs==23.2.0", *others)
