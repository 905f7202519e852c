"""Reads sets of contest problems: APPS, TACO and CodeContests."""

import difflib
import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from repairgym.common import MAX_RECORD_BYTES, TooLarge, read_text
from repairgym.tasks.analysis.syntax import try_parse
from repairgym.tasks.readers.row import Encoded, PublishedRow, Unusable, with_line_end
from repairgym.tasks.task import MAIN_FILES, AssertTests, Limits, StdioCase, StdioTests, Task

_PRELUDE = """import bisect, collections, functools, heapq, itertools, math, re, string, sys
from typing import *
from collections import Counter, OrderedDict, defaultdict, deque
from functools import lru_cache, reduce
"""
"""The judges give solutions common imports."""
_SAME = """def _as_json(value):
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    return {str(key): _as_json(item) for key, item in value.items()} if isinstance(value, dict) else value
"""
_CONTEST_LANGUAGES = {3: "python", 2: "cpp", 4: "java"}
_MAX_COMPARED = 20


class _Examples(BaseModel):
    """The tests of an APPS problem. With `fn_name`, each input is the arguments of a call."""

    inputs: list[Any] = []
    outputs: list[Any] = []
    fn_name: str | None = None


class AppsRow(PublishedRow):
    """A problem from APPS or TACO, with its first solution as a correct program into which bugs can be injected."""

    question: str
    input_output: Encoded[_Examples | None]
    solutions: Encoded[list[str] | None] = None
    problem_id: str | None = None
    id: str | None = None
    """TACO's rows have neither id."""

    def task(self) -> Task:
        if self.input_output is None or not self.input_output.inputs:
            raise Unusable("they have no tests")
        examples, code = self.input_output, next((each for each in self.solutions or () if try_parse(each)), None)
        if len(examples.inputs) != len(examples.outputs):
            raise Unusable("they have more inputs than outputs, or fewer")
        if code is None:
            raise Unusable("they have no solution in Python 3")
        pairs, files = zip(examples.inputs, examples.outputs, strict=True), {"main.py": with_line_end(code)}
        tests: AssertTests | StdioTests
        if examples.fn_name is None:
            cases = tuple(StdioCase(input=_text(given), output=_text(wanted)) for given, wanted in pairs)
            tests = StdioTests(cases=cases, compare="tokens")
        elif examples.fn_name.isidentifier():
            callee = f"Solution().{examples.fn_name}" if "class Solution" in code else examples.fn_name
            tests = AssertTests(cases=tuple(_call(callee, *pair) for pair in pairs), prelude=_PRELUDE, setup=_SAME)
        else:
            raise ValueError(f"input_output.fn_name: {examples.fn_name!r} is not a name")
        number = self.problem_id or self.id
        name = f"apps/{number}" if number else f"taco/{_digest(self.question, code)}"
        # APPS numbers its training and its test problems alike, from 0.
        program = f"problem/{_digest(self.question)}"
        fields = {"id": name, "program": program, "description": self.question, "files": files, "reference": files}
        return Task.model_validate({**fields, "tests": tests, "limits": Limits(cpu_seconds=4)})


def apps_folders(root: Path) -> list[Path]:
    """The problems of APPS in its original form, a folder for each."""
    return sorted(path.parent for path in [*root.glob("question.txt"), *root.glob("[0-9]*/question.txt")])


def apps_task(folder: Path) -> Task:
    row = {"problem_id": folder.name, "input_output": ""}
    for name in ("question.txt", "input_output.json", "solutions.json"):
        try:
            with suppress(FileNotFoundError):
                row[name.partition(".")[0]] = read_text(folder / name, MAX_RECORD_BYTES)
        except TooLarge as error:
            raise Unusable(f"their {error}") from None
    return AppsRow.model_validate(row).task()


class _Cases(BaseModel):
    """Tests, as a list for each side."""

    input: list[str] = []
    output: list[str] = []


class _Programs(BaseModel):
    """Submissions, and the number of each one's language."""

    language: list[int] = []
    solution: list[str] = []

    def written_in(self, language: int) -> list[str]:
        return [code for own, code in zip(self.language, self.solution, strict=True) if own == language]


class _Duration(BaseModel):
    """A time limit."""

    seconds: int = 0
    nanos: int = 0


class CodeContestsRow(PublishedRow):
    """A problem from CodeContests. The bug is a rejected submission, and the reference the most similar correct one."""

    name: str
    description: str
    public_tests: _Cases
    private_tests: _Cases = _Cases()
    generated_tests: _Cases = _Cases()
    solutions: _Programs
    incorrect_solutions: _Programs
    time_limit: _Duration = _Duration()
    input_file: str = ""
    output_file: str = ""

    def task(self) -> Task:
        parts = (self.public_tests, self.private_tests, self.generated_tests)
        cases = [StdioCase(input=i, output=o) for each in parts for i, o in zip(each.input, each.output, strict=True)]
        if not cases or self.input_file or self.output_file:
            raise Unusable("they have no tests on standard input")
        usable = (
            n for n in _CONTEST_LANGUAGES if self.solutions.written_in(n) and self.incorrect_solutions.written_in(n)
        )
        if (number := next(usable, None)) is None:
            raise Unusable("they have no rejected and accepted program in one of Python 3, C++ and Java")
        language, buggy = _CONTEST_LANGUAGES[number], self.incorrect_solutions.written_in(number)[0]
        accepted = self.solutions.written_in(number)[:_MAX_COMPARED]
        nearest = max(
            accepted, key=lambda code: difflib.SequenceMatcher(None, buggy.split(), code.split()).quick_ratio()
        )
        buggy, nearest = (_as_main(code) if language == "java" else code for code in (buggy, nearest))
        return Task(
            id=f"code-contests/{self.name.partition('. ')[0]}-{_digest(self.name, self.description)[:6]}",
            program=f"problem/{_digest(self.description)}",
            language=language,
            description=self.description,
            files={MAIN_FILES[language]: with_line_end(buggy)},
            reference={MAIN_FILES[language]: with_line_end(nearest)},
            tests=StdioTests(cases=tuple(cases), compare="tokens"),
            limits=Limits(cpu_seconds=max(2 * (self.time_limit.seconds + self.time_limit.nanos / 1e9), 4)),
        )


def _as_main(code: str) -> str:
    """Renames the public class, since Java wants it named as its file is."""
    public = re.search(r"^\s*public\s+(?:final\s+)?class\s+(\w+)", code, re.MULTILINE)
    return (
        re.sub(rf'"(?:\\.|[^"\\\n])*"|\b({public[1]})\b', lambda m: "Main" if m[1] else m[0], code) if public else code
    )


def _call(callee: str, arguments: object, wanted: object) -> str:
    """An expected result may be wrapped in a list, and JSON cannot tell whether it is."""
    accepted = [wanted, *wanted] if isinstance(wanted, list) and len(wanted) == 1 else [wanted]
    given = arguments if isinstance(arguments, list) else [arguments]
    return f"assert _as_json({callee}(*{_literal(given)})) in {_literal(accepted)}"


def _literal(value: object) -> str:
    """Python source for a value of JSON. Infinity and NaN have no literal."""
    text = json.dumps(value)
    return f"__import__('json').loads({text!r})" if "Infinity" in text or "NaN" in text else repr(value)


def _text(lines: object) -> str:
    return "\n".join(map(str, lines)) + "\n" if isinstance(lines, list) else str(lines)


def _digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:12]
