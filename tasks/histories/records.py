"""What is kept of a submission log."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from repairgym.common.schema import Record
from repairgym.tasks.task import MAIN_FILES, Identifier, Language, Limits, Line, Task, Tests


class Problem(Record):
    """A programming problem that authors submitted to, with its tests if they are known."""

    version: Literal[1] = 1
    id: Identifier
    description: str = ""
    tests: Tests | None = None
    limits: Limits = Limits(cpu_seconds=2)
    compile_flags: tuple[Line, ...] | None = None

    def task(self, language: Language, code: str, tests: Tests) -> Task:
        settings = {"description": self.description, "limits": self.limits, "compile_flags": self.compile_flags}
        own = {"language": language, "files": files_of(language, code), "tests": tests}
        return Task.model_validate({"id": self.id, "program": self.id, **own, **settings})


class Version(Record):
    """One submission."""

    code: str
    accepted: bool | None = None
    """None until it is judged."""
    place: str = Field(default="", exclude=True)
    """Its row in the log. It is not stored, since it would lead back to the author."""
    feedback: str | None = None
    """Correct feedback that was published with it."""


class Trace(Record):
    """One author's submissions to one problem, oldest first."""

    version: Literal[1] = 1
    problem: str
    author: str
    language: Language
    submissions: tuple[Version, ...]


class Pair(Record):
    """A rejected program, and the program by the same author that was later accepted."""

    version: Literal[1] = 1
    id: str
    problem: str
    author: str
    language: Language
    rejected: str
    accepted: str
    next_rejected: str | None = None
    """What the author changed it into, if that failed too."""
    feedback: str | None = None
    held_out: bool = False


@dataclass
class Log:
    """A submission log as read, with `notes` on what the reader assumed or left out."""

    traces: list[Trace]
    problems: dict[str, Problem]
    notes: list[str] = field(default_factory=list)


def files_of(language: Language, code: str) -> dict[str, str]:
    return {MAIN_FILES[language]: code}
