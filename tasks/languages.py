"""Tells the language of a repository's files, and which of them belong to its tests."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain

SUFFIXES = {
    "python": (".py",),
    "java": (".java",),
    "c": (".c", ".h"),
    "cpp": (".cpp", ".cc", ".cxx", ".h", ".hpp"),
    "javascript": (".js", ".mjs", ".cjs", ".jsx"),
    "typescript": (".ts", ".tsx", ".mts", ".cts"),
    "go": (".go",),
    "rust": (".rs",),
    "ruby": (".rb",),
    "php": (".php",),
    "csharp": (".cs",),
    "kotlin": (".kt",),
    "scala": (".scala",),
    "swift": (".swift",),
    "dart": (".dart",),
    "elixir": (".ex", ".exs"),
    "clojure": (".clj", ".cljc"),
    "julia": (".jl",),
    "lua": (".lua",),
    "ocaml": (".ml", ".mli"),
    "r": (".R", ".r"),
    "bash": (".sh",),
}
_TEST_PATH = re.compile(
    r"(^|/)(tests?/|__tests__/|spec/|test_|conftest\.py|test\.[cm]?[jt]s$)|[._](test|spec)\.\w+$|Test\.java$"
    r"|^tests?\.py$"
)
_DEPENDENCY_PATH = re.compile(r"(^|/)(node_modules|site-packages|\.venv)/")


def main_language(paths: Iterable[str]) -> str | None:
    """The language of most of these files. A header counts for both C and C++."""
    counts = Counter(name for path in paths for name, suffixes in SUFFIXES.items() if path.endswith(suffixes))
    return max(counts, key=counts.__getitem__, default=None)


def is_test_path(path: str) -> bool:
    return _TEST_PATH.search(path) is not None


def is_source_path(path: str, language: str) -> bool:
    """Whether it is the project's own code. For a language that is not in the table, any language's counts."""
    suffixes = SUFFIXES.get(language) or (*chain(*SUFFIXES.values()), f".{language}")
    return path.endswith(suffixes) and not is_test_path(path) and not _DEPENDENCY_PATH.search(path)
