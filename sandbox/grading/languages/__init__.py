"""A `Toolchain` for each language. It is the module of that name, except that C and C++ share `native`."""

from importlib import import_module
from typing import Protocol, cast

from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.containers.command import Command
from repairgym.sandbox.grading.languages.native import COMPILERS
from repairgym.sandbox.grading.reports import Harness
from repairgym.tasks import AssertTests


class Toolchain(Protocol):
    """Builds and runs one language. Each function compiles once for all cases, and may raise BuildError."""

    TOOLS: tuple[str, ...]
    """The programs that the sandbox must have."""

    def program(self, candidate: Candidate) -> Command:
        """The command that runs the candidate as a program."""

    def asserts(self, candidate: Candidate, tests: AssertTests) -> Harness:
        """The harness that runs the cases, which are named by their number from 0."""


def toolchain(language: str) -> Toolchain:
    return cast(Toolchain, COMPILERS.get(language) or import_module(f"{__name__}.{language}"))
