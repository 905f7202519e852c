"""Runs one program on one input, and tells what it did. Nothing is judged."""

import glob
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from repairgym.sandbox.containers.command import ROOT, BuildError, Outcome
from repairgym.sandbox.containers.container import ContainerSpec
from repairgym.sandbox.containers.slot import Slot
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.languages import toolchain
from repairgym.tasks import MAIN_FILES, Language, Limits, StdioCase, StdioTests, Task


@dataclass(frozen=True)
class Program:
    """Source code to build and run once, with its input and limits."""

    language: Language
    code: str
    stdin: str = ""
    limits: Limits = field(default_factory=Limits)
    files: Mapping[str, bytes] = field(default_factory=dict)
    """More files for its folder. Those that are text are there for the compiler too."""
    wanted: tuple[str, ...] = ()
    """Files of that folder to bring back."""


@dataclass(frozen=True)
class ProgramRun:
    """The result of running a `Program`: a build error, or the outcome of the run."""

    build_seconds: float
    build_error: str | None = None
    outcome: Outcome | None = None


def run_program(program: Program, slot: Slot) -> ProgramRun:
    entry, began = MAIN_FILES[program.language], time.monotonic()
    texts = {path: data.decode() for path, data in program.files.items() if _is_text(data)} | {entry: program.code}
    blobs = {path: data for path, data in program.files.items() if path not in texts}
    tests = StdioTests(cases=(StdioCase(output=""),))
    task = Task(id="program", language=program.language, files=texts, entry=entry, tests=tests, limits=program.limits)
    candidate = Candidate(task, texts, {}, slot, ContainerSpec())
    try:
        built = toolchain(program.language).program(candidate)
    except BuildError as error:
        return ProgramRun(time.monotonic() - began, str(error))
    seconds, collect = time.monotonic() - began, tuple(map(glob.escape, program.wanted))
    command = replace(built, stdin=program.stdin, keep_stdout=True, blobs={**blobs, **built.blobs}, collect=collect)
    outcome = candidate.run(replace(command, deep_stack=True))
    if error_text := next((str(each["build_error"]) for each in outcome.reports if "build_error" in each), None):
        return ProgramRun(seconds, error_text)
    collected = {os.path.relpath(path, ROOT): data for path, data in outcome.collected.items()}
    return ProgramRun(seconds, outcome=replace(outcome, collected=collected, reports=[]))


def _is_text(data: bytes) -> bool:
    return data.decode(errors="ignore").encode() == data
