"""The published Coffee data set. Each row is a rejected program, its author's accepted one, and feedback."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel, ConfigDict

from repairgym.common import Row
from repairgym.common.schema import validating
from repairgym.tasks.histories.cells import language_of, plain_code, plain_id
from repairgym.tasks.histories.records import Log, Problem, Trace, Version
from repairgym.tasks.task import Limits

# The metadata is in Korean: "time limit ... seconds" and "memory limit".
_LIMITS = {"cpu_seconds": r"시간 제한\W*(\d+(?:\.\d+)?)\s*초", "memory_mb": r"메모리 제한\W*(\d+)\s*MB"}


class _CoffeeRow(BaseModel):
    """The columns of the Coffee data set that are used."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    problem_id: str
    user_id: str
    wrong_code: str
    correct_code: str
    index: float = 0
    description: str = ""
    input_format: str = ""
    output_format: str = ""
    feedback: str = ""
    language: str = "python"
    metadata: Any = None

    def problem(self) -> Problem:
        formats = {"Input": self.input_format.strip(), "Output": self.output_format.strip()}
        parts = [self.description.strip(), *(f"{title}: {text}" for title, text in formats.items() if text)]
        found = {name: match[1] for name, form in _LIMITS.items() if (match := re.search(form, str(self.metadata)))}
        memory_mb = max(int(found.get("memory_mb", 1024)), 128)  # The interpreter needs more than the lowest limits.
        limits = Limits(cpu_seconds=float(found.get("cpu_seconds", 0)) or 2, memory_mb=memory_mb)
        return Problem(id=plain_id(self.problem_id), description="\n\n".join(filter(None, parts)), limits=limits)


def is_coffee(row: Row) -> bool:
    return {"wrong_code", "correct_code"} <= row.fields.keys()


def read_coffee(rows: Sequence[Row]) -> Log:
    """Reads the rows as a log. An author's rows for one accepted program make a trace, ordered by `index`."""
    problems, grouped, num_unsupported = {}, defaultdict(list), 0
    for row in rows:
        with validating(row.place):
            own = _CoffeeRow.model_validate(row.non_null)
            if (name := plain_id(own.problem_id)) not in problems:
                problems[name] = own.problem()
        code, feedback = plain_code(own.wrong_code), own.feedback or None
        rejected = Version(code=code, accepted=False, place=row.place, feedback=feedback)
        if language := language_of(own.language):
            grouped[name, own.user_id, language, plain_code(own.correct_code)].append((own.index, rejected))
        else:
            num_unsupported += 1
    traces = []
    for (problem, author, language, code), numbered in grouped.items():
        versions = [version for _, version in sorted(numbered, key=lambda each: each[0])]
        versions.append(Version(code=code, accepted=True, place=versions[-1].place))
        traces.append(Trace(problem=problem, author=author, language=language, submissions=tuple(versions)))
    notes = [f"Left out {num_unsupported} rows in a language that the sandbox does not run."] if num_unsupported else []
    return Log(traces, problems, notes)
