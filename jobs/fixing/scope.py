"""What a repair may change: source, and never the tests or how they are run."""

import ast
import re
import warnings
from collections.abc import Container
from pathlib import PurePosixPath

from pygments.lexers import find_lexer_class_for_filename

from repairgym.jobs.fixing.source import Source
from repairgym.tasks import try_parse

_TEST_PATH = re.compile(
    r"(^|/)(tests?|testing|specs?|__tests__|__mocks__)/"
    r"|(^|/)(tests?|conftest|run_?tests|setup|noxfile|sitecustomize|usercustomize)\.\w+$"
    r"|(^|/)tests?[_-]|[_.-](tests?|spec|unittest)\.\w+$|\.(conf|config)\.\w+$|(^|/)\."
    r"|(^|/)Test[A-Z]\w*\.java$|Tests?\.java$"
)
_OTHER_TEST_PATH = re.compile(
    r"(?i:(^|/|\.)(tests?|specs?|x?t|e2e|cypress|features)/)|Tests?/|(Tests?\d*|Spec|_SUITE|\.cy)\.\w+$"
    r"|\.(t|feature|bats|gemspec|rake)$|(^|/)((build|settings)\.(gradle|sbt|zig|rs)\b|mix\.exs$|Package\.swift$)"
)
"""The further conventions of the languages that only an agent can repair."""
_INTERPRETER = r"(?:^|[;&|\t\"']|\b(?:perl|ruby|php|lua|Rscript|julia|node|tsx|ts-node|deno|bun|run))\s*(?:-\S+\s+)*"
_RUST_TESTS = re.compile(
    r"^([ \t]*)(?:#\[.*\]\s*)*#\[(?:cfg\(test\)\]\s*mod \w+ \{|(?:\w+::)?test\b)(?s:.*?)(?:^\1\}|\Z)", re.MULTILINE
)
_FRAMEWORK = re.compile(
    r"^\s*(import|from) (static )?(pytest|unittest(?!\.mock| import mock)|org\.junit|org\.testng)\b"
    r"|^\s*#\s*include\s*[<\"](gtest|catch|doctest|cmocka|unity)|[\"']node:test[\"']",
    re.MULTILINE,
)
_NOT_CODE = ("configs", "data", "diff", "html", "make", "markup", "shell", "special", "textfmts")
"""Families of Pygments' lexers. Shell scripts are among them, because they mostly build the code or run its tests."""
_EXPECTATIONS = re.compile("expect|golden|snapshot|answer|fixture|testdata", re.IGNORECASE)
_ASSERTION = re.compile(r"^.*\b(assert|expect\(|>>> ).*$", re.MULTILINE)
_TEST_FUNCTION = re.compile(r"^(def test_|class Test[A-Z]).*(\n([ \t].*)?)*?\n[ \t]+assert ", re.MULTILINE)
_DOCTEST = re.compile(r"^\s*>>>.*(?:\n.*\S.*)*", re.MULTILINE)


def is_test_path(path: str) -> bool:
    return _TEST_PATH.search(path) is not None


def is_code(path: str) -> bool:
    """Whether a file's suffix is that of a programming language, and it is no test by that language's conventions."""
    may_be_source = PurePosixPath(path).suffix and not _OTHER_TEST_PATH.search(path)
    lexer = find_lexer_class_for_filename(path) if may_be_source else None
    return lexer is not None and lexer.__module__.rpartition(".")[2] not in _NOT_CODE


def is_resource(path: str, files: Container[str]) -> bool:
    """Whether a file that is no code is prose, or data among the code. Any other may be the tests' data."""
    pure = PurePosixPath(path)
    is_among_code = any(f"{folder}/__init__.py" in files or folder.name == "src" for folder in pure.parents[:-1])
    return (pure.suffix in (".md", ".rst") or is_among_code) and not _EXPECTATIONS.search(path)


def holds_tests(path: str, source: Source, command: str) -> bool:
    """Whether a source uses a test framework, or is a program that the test command itself runs."""
    if _FRAMEWORK.search(source.text):
        return True
    pure = PurePosixPath(path)
    file = rf"(?:\./)?(?:{re.escape(path)}|{re.escape(pure.name)})(?![\w./])"
    module = rf"{re.escape('.'.join(pure.with_suffix('').parts))}(?![\w./])"
    if source.language == "python":
        run = rf"\bpy[\w.]*(?:\s+-\w+)*\s+[\"']?{file}|(?:^|[;&|])\s*{file}|\bpython[\d.]*\s+-m\s+{module}"
        return re.search(run, command) is not None or _TEST_FUNCTION.search(source.text) is not None
    if source.language is None:
        return re.search(_INTERPRETER + file, command, re.MULTILINE) is not None
    is_named = re.search(rf"(?<![\w.-])(?:{file}|{module})", command) is not None
    return is_named and (source.language == "javascript" or re.search(r"\bmain\s*\(", source.text) is not None)


def keeps_checks(before: Source, text: str) -> bool:
    """Whether the new text has every assertion, doctest and test function that the source has among its code."""
    if before.language == "python" and (checks := _python_checks(before.text)) is not None:
        return checks <= (_python_checks(text) or set())
    old, new = ([found[0] for found in _RUST_TESTS.finditer(each)] for each in (before.text, text))
    lines = set(map(str.strip, text.splitlines()))
    return old == new[: len(old)] and all(found[0].strip() in lines for found in _ASSERTION.finditer(before.text))


def parse_python(text: str) -> ast.Module | None:
    with warnings.catch_warnings(action="ignore"):
        return try_parse(text)


def _python_checks(text: str) -> set[str] | None:
    if (tree := parse_python(text)) is None:
        return None
    checks: set[str] = set()
    for node in ast.walk(tree):
        match node:
            case ast.Assert():
                checks.add(ast.dump(node))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) if re.match("[Tt]est", name):
                checks.add(ast.dump(node))
            case ast.If(test) if "'__main__'" in ast.unparse(test) and re.search("assert|test", ast.unparse(node)):
                checks.add(ast.dump(node))
            case ast.Constant(str(value)):
                checks.update(_DOCTEST.findall(value))
    return checks
