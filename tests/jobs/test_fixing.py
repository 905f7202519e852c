"""The parts of `fix` that need no model."""

import pytest

from repairgym.jobs.fixing.files import list_files
from repairgym.jobs.fixing.project import ProjectConfig, open_project
from repairgym.jobs.fixing.scope import holds_tests, is_code, is_test_path, keeps_checks
from repairgym.jobs.fixing.search import trim
from repairgym.jobs.fixing.source import Source
from repairgym.jobs.fixing.suspects import Suspect, find_suspects
from repairgym.jobs.fixing.trials import CommandRunner
from repairgym.jobs.fixing.views import overview_of
from repairgym.sandbox.config import SandboxConfig
from support import git_repository


@pytest.mark.parametrize(
    "data",
    [
        "a = 'é'\r\nb = 1\r\n".encode("utf-8-sig"),
        "a = 'é'\r\nb = 1".encode(),
        "a = 'é'\r\nb = 1\n".encode(),
        "a = 'é'\nb = 1\n".encode("latin-1"),
    ],
)
def test_a_model_sees_plain_text_and_the_file_keeps_its_form(data):
    source = Source(data, "python")
    assert source.text == "a = 'é'\nb = 1\n"
    assert source.encode("a = 'é'\nb = 2\n") == data.replace(b"1", b"2")


def test_tests_and_their_settings_are_told_from_source():
    tests = [
        "tests/helpers.py",
        "a/test_b.py",
        "conftest.py",
        "app/tests.py",
        "a.spec.js",
        "jest.config.js",
        "ATest.java",
    ]
    assert all(map(is_test_path, tests))
    assert not any(map(is_test_path, ["latest.py", "contest/a.py", "src/config.py", "Testament.java"]))
    plain = Source(b"x = 1\n", "python")
    for command in ("python check.py", "python3 -u ./check.py", "python -m check", "pytest -q check.py", "./check.py"):
        assert holds_tests("check.py", plain, command)
    for command in ("pytest --cov check", "python -m doctest check.py", "python recheck.py", "pytest -k check"):
        assert not holds_tests("check.py", plain, command)
    assert holds_tests("cases.py", Source(b"import unittest\n", "python"), "make check")


def test_in_other_languages_too_tests_scripts_and_data_are_told_from_source():
    others = "t/a.t A.Tests/Unit1.cs Tests/A/B.swift a.cy.ts e2e/a.ts a_SUITE.erl mix.exs check.sh a.json Gemfile"
    assert not any(map(is_code, others.split()))
    assert all(map(is_code, ["src/a.ts", "lib/A.pm", "src/lib.rs", "contest/a.go", "Latest.cs"]))
    assert not is_test_path("src/main/java/TypeSpec.java")
    plain = Source(b"1\n", None)
    assert holds_tests("check.rb", plain, "make test\ntest:\n\truby -w check.rb")
    assert not holds_tests("src/a.ts", plain, "tsc --strict src/a.ts && node out/check.js")


def test_rusts_inline_tests_cannot_be_changed():
    tests = (
        "#[cfg(test)]\nmod tests {\n    #[test]\n    fn a() {\n        assert_eq!(\n            f(), 2);\n    }\n}\n"
    )
    source = Source((text := f"fn f() -> u8 {{\n    assert!(true);\n    1\n}}\n{tests}").encode(), None)
    assert keeps_checks(source, text.replace("    1", "    2"))
    for old, new in [("f(), 2", "f(), 1"), ("#[test]", "#[test] #[ignore]"), ("assert!", "// assert!"), (tests, "")]:
        assert not keeps_checks(source, text.replace(old, new))


def test_checks_among_the_source_cannot_be_changed():
    text = 'def f(x):\n    """\n    >>> f(1)\n    2\n    """\n    assert x > 0\n    return x + 3\n'
    source = Source(text.encode(), "python")
    assert keeps_checks(source, text.replace("+ 3", "+ 1"))
    assert not keeps_checks(source, text.replace("2", "4"))
    assert not keeps_checks(source, text.replace("x > 0", "True"))


@pytest.mark.parametrize("num_spans", [3, 7])
def test_only_the_spans_that_are_needed_are_kept(num_spans):
    before = "".join(f"old{n}\nsame{n}\n" for n in range(num_spans))
    repair = trim({"a": before}, {"a": before.replace("old", "new")}, lambda t: "new0" in t["a"] and "new2" in t["a"])
    assert repair == {"a": before.replace("old0", "new0").replace("old2", "new2")}


def test_an_overview_of_a_long_file_shows_what_is_nearest_the_suspect():
    texts = {"a.py": "".join(f"line_{n} = 1\n" for n in range(1, 401))}
    suspect = Suspect("a.py", range(230, 233), "")
    shown = overview_of([suspect], texts, lambda task: task.shown["a.py"].count("\n") < 90, whole=False).task.shown
    assert shown["a.py"].startswith("[... line 201 ...]\n") and shown["a.py"].endswith("line_280 = 1\n[...]\n")


def test_the_copy_has_uncommitted_work_and_nested_repositories(tmp_path):
    root = git_repository(tmp_path / "root", {"a.py": "", "gone.py": "", ".gitignore": "*.log\nout\n"})
    git_repository(root / "inner", {"b.py": ""})
    (root / "gone.py").unlink()
    (root / "out").mkdir()
    for path in ("new.py", "a.log", "out/c.py"):
        (root / path).touch()
    assert list_files(root, tmp_path / "one") == [".gitignore", "a.py", "inner/b.py", "new.py"]
    assert list_files(root / "out", tmp_path / "two") == ["c.py"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("x + 1", "x - 1", "lib.py:8 (step)"),
        ("x * RATE", "x * RATIO", "lib.py:4 (scale)"),
        ("x * RATE", "x * * RATE", "lib.py:1"),
        ("RATE = 2", "RATE = 3", "rates.py:1"),
    ],
)
def test_the_bug_is_among_the_first_suspects(tmp_path, old, new, expected):
    functions = ["scale(x):\n    return x * RATE", "step(x):\n    return x + 1", "other(x):\n    return x"]
    files = {
        "rates.py": "RATE = 2\n",
        "lib.py": "\n\n\ndef ".join(["from rates import RATE", *functions]),
        "test_lib.py": "from lib import *\n"
        "def test_a(): assert other(scale(1)) == 2\ndef test_b(): assert other(step(1)) == 2\n"
        "def test_c(): assert other(1) == 1\n",
    }
    git_repository(tmp_path, {path: text.replace(old, new) for path, text in files.items()})
    config = ProjectConfig(path=tmp_path, command="pytest", setup="true", sandbox=SandboxConfig(slots=1))
    with open_project(config) as project:
        suspects = list(map(str, find_suspects(project, CommandRunner(project, 60).trace({}))))
    assert expected in suspects[: 3 if "rates" in expected else 1]
