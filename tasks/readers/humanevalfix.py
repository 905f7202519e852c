"""HumanEvalFix, from HumanEvalPack, in four languages. The prompt gets the docstring; the tests stay hidden."""

import re

from repairgym.tasks.readers.published import PublishedRow
from repairgym.tasks.task import AssertTests, Language, Task

_LANGUAGES: dict[str, tuple[Language, str]] = {
    "Python": ("python", "main.py"),
    "Java": ("java", "Solution.java"),
    "CPP": ("cpp", "main.cpp"),
    "JavaScript": ("javascript", "main.js"),
}
# The official harness gives programs common imports.
_CPP_HEADERS = "stdlib.h algorithm cmath math.h numeric stdio.h vector set map queue string climits cstring iostream"
_PRELUDES = {
    "python": "import collections, copy, datetime, functools, heapq, itertools, math, re, string, sys\n"
    "from typing import *\nfrom collections import *\n",
    "cpp": "".join(f"#include <{header}>\n" for header in _CPP_HEADERS.split()) + "using namespace std;\n",
}


class HumanEvalFixRow(PublishedRow):
    task_id: str
    declaration: str
    buggy_solution: str
    canonical_solution: str
    test: str
    docstring: str = ""

    def task(self) -> Task:
        prefix = self.task_id.partition("/")[0]
        if prefix not in _LANGUAGES:
            raise ValueError(f"task_id: HumanEvalFix is supported in {', '.join(_LANGUAGES)}, not in {prefix}")
        language, path = _LANGUAGES[prefix]
        libraries = ("-lcrypto",) if "openssl/" in self.declaration else ()
        return Task(
            id=self.task_id,
            language=language,
            description=self.docstring,
            files={path: self.declaration + self.buggy_solution},
            reference={path: self.declaration + self.canonical_solution},
            tests=AssertTests(cases=(self._case(language),), prelude=_PRELUDES.get(language, "")),
            compile_flags=("-std=c++11", "-w", *libraries) if language == "cpp" else None,
        )

    def _case(self, language: Language) -> str:
        """Calls a test function that the published row only defines."""
        defined = re.search(r"^const (test\w*) = \(\)", self.test, re.MULTILINE) if language == "javascript" else None
        return f"{self.test}\n;{defined[1]}()" if defined and f"{defined[1]}()" not in self.test else self.test
