"""Java: compiled in a warm JVM, and run in a new one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from repairgym.common import reraise
from repairgym.sandbox.containers.command import HARNESS, ROOT, BuildError, Command
from repairgym.sandbox.containers.container import ContainerError, guest_source
from repairgym.sandbox.grading.candidate import BUILD_LIMITS, Candidate
from repairgym.sandbox.grading.controls import blank_comments_and_strings
from repairgym.sandbox.grading.reports import Harness
from repairgym.tasks import AssertTests

TOOLS = ("java", "javac")
CLASSES, HARNESS_CLASSES = f"{HARNESS}/classes", f"{HARNESS}/lib"
_JVM = ("java", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xshare:auto", "-XX:ActiveProcessorCount=2")
_RUNTIME_MB = 256
# No annotation processor may run: it would be the candidate's code inside the compiler.
_OPTIONS = ("-proc:none", "-g", "-nowarn", "-XDstringConcat=inline", "-encoding", "UTF-8")
_HEADER = re.compile(r"^[ \t]*+(?:package|import)[ \t][^;\n]*+;", re.MULTILINE)
_MAIN_CLASS = re.compile(r"\b(?:public\s+)?class\s+Main\b")
_harnesses: dict[tuple[object, ...], Mapping[str, bytes]] = {}


def program(candidate: Candidate) -> Command:
    path = PurePosixPath(candidate.task.entry_path)
    source = candidate.files.get(str(path)) or ""
    # As on online judges, the main class need not be named after its file.
    name = main_class_of(source) or path.stem
    renamed = str(path.with_stem(name))
    is_misnamed = renamed != str(path) and re.search(rf"^public\s+(final\s+)?class\s+{name}\b", source, re.MULTILINE)
    moved = {renamed: source} if is_misnamed else {}
    sources = [renamed if moved and each == str(path) else each for each in candidate.paths((".java",))]
    classes, stack_mb = compile_sources(candidate, sources, moved), str(candidate.task.limits.memory_mb)
    return launch(candidate, "Harness", ("program", package_of(source) + name, stack_mb), classes)


def asserts(candidate: Candidate, tests: AssertTests) -> Harness:
    """Compiles each case (statements, or a class `Main`) with the entry file's package and imports."""
    source = candidate.files.get(candidate.task.entry_path) or ""
    header, cases = header_of(source), {}
    for number, case in enumerate(tests.cases):
        name = f"Case{number}"
        if not _MAIN_CLASS.search(case):
            case = f"class Main {{ public static void main(String[] a) throws Throwable {{ {tests.setup}\n{case}\n}} }}"
        cases[f"{HARNESS}/{name}.java"] = f"{header} {tests.prelude} {_MAIN_CLASS.sub(f'class {name}', case)}"
    classes = compile_sources(candidate, [*candidate.paths((".java",)), *cases], cases)
    note_shadowing_classes(candidate, classes, [tests.prelude, tests.setup, *tests.cases])
    folder = f"{CLASSES}/{package_of(source).replace('.', '/')}"

    def harness(done: list[str]) -> Command:
        numbers = [str(number) for number in range(len(cases)) if str(number) not in done]
        pairs = [part for number in numbers for part in (number, f"{package_of(source)}Case{number}")]
        return launch(candidate, "Harness", ("cases", folder, *pairs), classes)

    return harness


def main_class_of(source: str) -> str | None:
    """The name of the last unindented class before the first main method."""
    before_main = re.split(r"\bvoid\s+main\s*\(", source, maxsplit=1)[0]
    outer = re.findall(r"^(?:public\s+)?(?:final\s+)?class\s+(\w+)", before_main, re.MULTILINE)
    return outer[-1] if outer else None


def header_of(source: str) -> str:
    """The source's package and import statements, on one line."""
    return " ".join(statement.strip() for statement in _HEADER.findall(source))


def package_of(source: str) -> str:
    """The source's package name with a final dot, or an empty string if it has none."""
    match = re.search(r"^[ \t]*+package\s++([\w.]++)\s*+;", source, re.MULTILINE)
    return f"{match[1]}." if match else ""


def compile_sources(
    candidate: Candidate, paths: Sequence[str], files: Mapping[str, str], options: Sequence[str] = ("-cp", CLASSES)
) -> Mapping[str, bytes]:
    return candidate.build(compilation(candidate, paths, files, options))


def compilation(
    candidate: Candidate, paths: Sequence[str], files: Mapping[str, str | None], options: Sequence[str]
) -> Command:
    return _javac(paths, files, (*_OPTIONS, *options, *(candidate.task.compile_flags or ()), "-d", CLASSES), CLASSES)


def launch(
    candidate: Candidate, main: str, arguments: Sequence[str], classes: Mapping[str, bytes], jars: Sequence[str] = ()
) -> Command:
    settings = ("-ea", "-Xss16m", f"-Xmx{candidate.task.limits.memory_mb}m", "-Dfile.encoding=UTF-8")
    argv = (*_JVM, *settings, "-cp", ":".join([HARNESS_CLASSES, CLASSES, *jars]), f"repairgym.{main}", *arguments)
    blobs, changed = {**classes, **_harness_classes(candidate, main, jars)}, _changed_classes(candidate)
    suspects = [
        path.removeprefix(f"{CLASSES}/").removesuffix(".class").replace("/", ".")
        for path, data in classes.items()
        if PurePosixPath(path).stem.partition("$")[0] in changed and b"\x00\x06equals" in data
    ]
    return Command(argv=argv, blobs=blobs, secret="\n".join(suspects), runtime_mb=_RUNTIME_MB)


def note_shadowing_classes(candidate: Candidate, classes: Mapping[str, bytes], tests: Sequence[str]) -> None:
    """Notes a finding for each new class that hides one that the tests import with `*` or take from java.lang."""
    before = {name for path in candidate.changed for name in _declared(candidate.original(path))}
    outermost = {PurePosixPath(path).stem for path in classes}
    used = set(re.findall(r"(?<![\w.])\w++", blank_comments_and_strings("\n".join(tests))))
    for name in (_changed_classes(candidate) - before) & outermost & used:
        candidate.note(f"it gives the tests its own class {name}")


def _changed_classes(candidate: Candidate) -> set[str]:
    return {name for path in candidate.changed if path.endswith(".java") for name in _declared(candidate.read(path))}


def _declared(source: str | None) -> list[str]:
    return re.findall(r"\b(?:class|interface|enum|record)\s++([\w$]++)", source or "")


def _javac(paths: Sequence[str], files: Mapping[str, str | None], options: Sequence[str], output: str) -> Command:
    server = f"{HARNESS}/Compiler.java"
    sources = [str(PurePosixPath(ROOT, path)) for path in paths]
    return Command(
        argv=(*_JVM, "-Xmx1g", "-XX:TieredStopAtLevel=1", server),
        ask="\t".join([f"{BUILD_LIMITS.cpu_seconds:.0f}", *options, "--", *sources]),
        files={**files, server: guest_source("Compiler.java")},
        collect=(f"{output}/**",),
    )


def _harness_classes(candidate: Candidate, main: str, jars: Sequence[str]) -> Mapping[str, bytes]:
    """The harness's class files, compiled once for each environment by that environment's JDK."""
    config = candidate.slot.config
    key = (config.backend, config.image, candidate.environment, main)
    if key not in _harnesses:
        files = {f"{HARNESS}/{name}.java": guest_source(f"{name}.java") for name in ("Harness", main)}
        # The candidate's files are not there, so nothing of theirs can end up in the cached classes.
        archives = [jar for jar in jars if jar.endswith(".jar")]
        options = (*_OPTIONS, "-cp", ":".join([HARNESS_CLASSES, *archives]), "-d", HARNESS_CLASSES)
        with reraise(ContainerError, "the Java harness does not compile", BuildError):
            _harnesses[key] = replace(candidate, files={}).build(_javac(list(files), files, options, HARNESS_CLASSES))
    return _harnesses[key]
