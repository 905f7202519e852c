"""HumanEvalFix, from HumanEvalPack. The prompt gets the docstring; the tests stay hidden."""

from repairgym.tasks.readers.published import PublishedRow
from repairgym.tasks.task import AssertTests, Task

# The official harness gives programs common imports.
_PYTHON_PRELUDE = """\
import collections, copy, datetime, functools, heapq, itertools, math, re, string, sys
from typing import *
from collections import *
"""


class HumanEvalFixRow(PublishedRow):
    task_id: str
    declaration: str
    buggy_solution: str
    canonical_solution: str
    test: str
    docstring: str = ""

    def task(self) -> Task:
        return Task(
            id=self.task_id,
            description=self.docstring,
            files={"main.py": self.declaration + self.buggy_solution},
            reference={"main.py": self.declaration + self.canonical_solution},
            tests=AssertTests(cases=(self.test,), prelude=_PYTHON_PRELUDE),
        )
