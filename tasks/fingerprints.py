"""Recognises a set of tasks again, and a program or a function whatever its names, comments and layout."""

import hashlib
import json
import keyword
import re
from collections.abc import Iterable
from functools import lru_cache

from repairgym.tasks.analysis.functions import find_functions
from repairgym.tasks.origins import repaired_texts
from repairgym.tasks.task import Task

_MIN_TOKENS = 20
_STRING = r""""(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?"""
"""It may be unclosed, or a line of quotes would take quadratic time."""
_PYTHON_REMARK = re.compile(
    rf"""(?m)#.*|^[ \t]*(?:import |from \S+ import ).*|^[ \t]*[rR]?(\"\"\"|''')[\s\S]*?\1|(?P<kept>{_STRING})"""
)
_OTHER_REMARK = re.compile(rf"(?m)//.*|/\*[\s\S]*?(?:\*/|\Z)|^(?:#include|import |using ).*|(?P<kept>{_STRING})")
_TOKEN = re.compile(rf"{_STRING}|\.?\w+(?:\s*\()?|[^\s;]")
_NEEDLESS_BRACKETS = re.compile(
    r"(?m)(\b(?:return|if|elif|while)|=)[ \t]*+\(((?:[^()\n]|\((?:[^()\n]|\([^()\n]*+\))*+\))++)\)(?=[ \t\r:;]*+$)"
)
_PYTHON_FUNCTION = re.compile(r"(?m)^([ \t]*+)(?:async )?def .*(?:\n(?:\1[ \t)].*|[ \t\r]*$))*+")
_PYTHON_DEFINITION = re.compile(r"\b(?:def|class) +(\w+)")
_KEYWORDS = {*keyword.kwlist, "true", "false", "null", "switch", "case", "do", "new", "throw", "catch", "function"}
_NOTES_ON_A_TASK = {"date", "weight", "described_by", "caveat"}
"""The fields that change neither a prompt nor a verdict."""


def digest_of(tasks: Iterable[Task]) -> str:
    """Identifies these tasks in stored work. Fields at their defaults are left out, so a new one changes nothing."""
    digest = hashlib.sha256()
    for task in tasks:
        fields = task.model_dump(exclude_defaults=True, exclude=_NOTES_ON_A_TASK)
        digest.update(json.dumps([task.tests.kind, fields], sort_keys=True).encode())
    return digest.hexdigest()[:32]


@lru_cache(maxsize=4096)
def fingerprint(code: str, language: str) -> str:
    """The code's tokens, with its own names numbered. Attributes, and the functions that it only calls, keep theirs."""
    code = _without_remarks(code, language)
    if language == "python":
        code, defined = _NEEDLESS_BRACKETS.sub(r"\1 \2", code), set(_PYTHON_DEFINITION.findall(code))
    else:
        defined = {function.name for function in find_functions(code, language)}
    numbers: dict[str, int] = {}
    tokens = []
    for token in _TOKEN.findall(code):
        name, is_call = token.rstrip("( \t\r\n") or token, len(token) > 1 and token.endswith("(")
        if name.isidentifier() and name not in _KEYWORDS and (name in defined or not is_call):
            name = f"${numbers.setdefault(name, len(numbers))}"
        tokens += [name, "("] if is_call else [name]
    return " ".join(tokens).replace('"', "'")


def program_fingerprint(texts: Iterable[str], language: str) -> str:
    """That of a program of any number of files. With one file of one function, it is that function's."""
    return "\n".join(sorted(filter(None, (fingerprint(text, language) for text in texts))))


@lru_cache(maxsize=4096)
def function_fingerprints(code: str, language: str) -> frozenset[str]:
    code = _without_remarks(code, language)
    if language == "python":  # Parsing would take most of the time of a split.
        texts = [found[0] for found in _PYTHON_FUNCTION.finditer(code)]
    else:
        lines = code.split("\n")
        texts = ["\n".join(lines[each.lines.start - 1 : each.lines[-1]]) for each in find_functions(code, language)]
    return frozenset(fingerprint(text, language) for text in texts)


def is_distinctive(mark: str) -> bool:
    """Whether the code with this fingerprint is too long to turn up by chance."""
    return mark.count(" ") >= _MIN_TOKENS


def bug_fingerprint(task: Task) -> str:
    """That of a program's buggy code. Unrelated tasks may share a stub, so the description then tells them apart."""
    mark = program_fingerprint(task.files.values(), task.language)
    return f"bug: {mark}\n{'' if is_distinctive(mark) else task.description}"


def answer_fingerprint(task: Task) -> str:
    """That of a program's correct code. Without a reference it is the bug's, whose answer tests alone can teach."""
    fixed = repaired_texts(task)
    return (fixed != task.files and program_fingerprint(fixed.values(), task.language)) or bug_fingerprint(task)


def _without_remarks(code: str, language: str) -> str:
    """Takes out comments, docstrings and imports."""
    return (_PYTHON_REMARK if language == "python" else _OTHER_REMARK).sub(r"\g<kept>", code)
