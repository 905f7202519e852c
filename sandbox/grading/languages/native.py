"""The toolchain that C and C++ share."""

import re
import secrets
from dataclasses import dataclass, replace

from repairgym.sandbox.containers.command import HARNESS, ROOT, BuildError, Command
from repairgym.sandbox.containers.container import guest_source
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.languages.macros import NewMacros
from repairgym.sandbox.grading.reports import Harness
from repairgym.tasks import AssertTests, reference_changes

_BINARY = "/tmp/program"
_AFTER_REPAIR = "#undef main\n#undef NDEBUG\n#undef assert\n#include <assert.h>"
_IN_ASSERT = "__assert_fail if else void bool static_cast sizeof"
"""The names that `assert` may expand to."""
_MAIN = re.compile(r"\bint\s+main\s*\(\s*(void)?\s*\)")


@dataclass(frozen=True)
class Native:
    """A `Toolchain` for a compiler with gcc's command line."""

    TOOLS: tuple[str]
    suffixes: tuple[str, ...]
    default_flags: tuple[str, ...]

    def program(self, candidate: Candidate) -> Command:
        return self._build(candidate, f"{ROOT}/{candidate.task.entry_path}", {})

    def asserts(self, candidate: Candidate, tests: AssertTests) -> Harness:
        """Compiles the candidate and all cases as one translation unit. Each case runs in a process of its own."""
        names = [f"repairgym_case_{number}" for number in range(len(tests.cases))]
        keys = [secrets.token_hex(8) for _ in names]
        cases = "\n".join([tests.setup, *map(_as_function, names, tests.cases)])
        ending = [
            f"static int (*repairgym_cases[])(void) = {{{', '.join(names)}}};",
            guest_source("harness.c").replace("REPAIRGYM_KEYS", ", ".join(f"{{0x{k[:8]}, 0x{k[8:]}}}" for k in keys)),
        ]
        macros = _new_macros(candidate, "\n".join([_IN_ASSERT, cases, *ending]))
        include, path = f'#include "{ROOT}/{candidate.task.entry_path}"', f"{HARNESS}/cases{self.suffixes[0]}"

        def build(include: str, cases: str) -> Command:
            unit = [tests.prelude, "#define main repairgym_candidate_main", include, _AFTER_REPAIR, cases, *ending]
            return self._build(candidate, path, {path: "\n".join(unit)})

        try:
            built = build(macros.around(include), cases)
        except BuildError:
            if not (macros.names and macros.are_like_functions):
                raise
            built = build(include, macros.enclosed(cases))  # What the tests use exists only as a macro.

        def harness(done: list[str]) -> Command:
            number = next(number for number in range(len(names)) if str(number) not in done)
            return replace(built, argv=(_BINARY, str(number)), key=keys[number], only_test=str(number))

        return harness

    def _build(self, candidate: Candidate, main: str, files: dict[str, str]) -> Command:
        task = candidate.task
        others = [f"{ROOT}/{path}" for path in candidate.paths(self.suffixes) if path != task.entry_path]
        flags = self.default_flags if task.compile_flags is None else task.compile_flags
        argv = (*self.TOOLS, "-o", _BINARY, f"-I{ROOT}", main, *others, *flags)
        blobs = candidate.build(Command(argv=argv, files=files, collect=(_BINARY,)))
        return Command(argv=(_BINARY,), blobs=blobs, runtime_mb=16)


COMPILERS = {
    "c": Native(("gcc",), (".c",), ("-O1", "-w", "-lm")),
    "cpp": Native(("g++",), (".cpp", ".cc", ".cxx"), ("-std=c++17", "-O1", "-w")),
}


def _new_macros(candidate: Candidate, tests: str) -> NewMacros:
    task = candidate.task
    known = [*task.files.values(), *filter(None, reference_changes(task, task.files).values())]
    return NewMacros.of(filter(None, map(candidate.read, candidate.changed)), known, tests)


def _as_function(name: str, case: str) -> str:
    """Wraps a case's statements in a function, or renames its `int main()` and adds the return that main may omit."""
    if not _MAIN.search(case):
        return f"static int {name}(void) {{\n{case}\n; return 0; }}"
    body, _, rest = _MAIN.sub(f"static int {name}(void)", case, count=1).rpartition("}")
    return f"{body}; return 0; }}{rest}"
