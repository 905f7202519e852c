"""Reads Defects4J's bugs from its installation. Its own command checks each out, builds it and runs its tests."""

import csv
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

from repairgym.common import MAX_RECORD_BYTES, InputError, TooLarge, as_input_error, read_text
from repairgym.common.schema import suggest
from repairgym.tasks.patches.diffs import reverse_diff
from repairgym.tasks.patches.patch import PatchError
from repairgym.tasks.task import CommandTests, Limits, Repository, Task

OTHER_TESTS = "the other relevant tests"
FAILURES_FOLLOW = "== failing_tests"
_LIMITS = Limits(cpu_seconds=1800, wall_seconds=1800, memory_mb=8192, output_mb=64, disk_mb=1024, processes=1024)
# The checkout is made from the fixed revision, which git's and Subversion's own folders still hold.
_FORGET_HISTORY = r"find /tmp/checkout \( -name .git -o -name .svn \) -prune -exec rm -rf {} +"
_FILE_HEADER = re.compile(r"^(--- |\+\+\+ )(?!/dev/null)([^\t\r\n]+).*(?=\n(?:\+\+\+ |@@))", re.MULTILINE)


def defects4j_tasks(project: str, bugs: list[str]) -> Iterator[Task]:
    """Yields a task for each of `bugs`, or by default for each active bug. The project `all` means every project."""
    if (command := shutil.which("defects4j")) is None:
        raise InputError("the `defects4j` command is not on PATH: install Defects4J first")
    if not project.isalnum() or not all(bug.isdecimal() for bug in bugs):
        raise InputError("expected defects4j:PROJECT or defects4j:PROJECT:1,2,3")
    framework = Path(command).resolve().parent.parent
    if not (projects := sorted(path.parent.name for path in framework.glob("projects/*/active-bugs.csv"))):
        raise InputError(f"{command} is not in an installation of Defects4J 2 or 3: {framework}/projects has no bugs")
    if project not in ("all", *projects):
        raise InputError(f"Defects4J has no project {project}; {suggest(project, projects)}")
    for name in projects if project == "all" else [project]:
        with as_input_error(f"cannot read Defects4J's {name}", OSError, KeyError, TooLarge, csv.Error):
            yield from _project_tasks(framework.parent, framework / "projects" / name, bugs)


def _project_tasks(home: Path, folder: Path, bugs: list[str]) -> Iterator[Task]:
    rows = csv.DictReader(read_text(folder / "active-bugs.csv", MAX_RECORD_BYTES).splitlines())
    revisions = {row["bug.id"]: row["revision.id.fixed"] for row in rows}
    layouts = csv.reader(read_text(folder / "dir-layout.csv", MAX_RECORD_BYTES).splitlines())
    source_folders = {row[0]: row[1] for row in layouts if row}
    tools, start = _tools(home)
    mounts = tuple(map(str, [*_without_answers(home, folder), *tools]))
    for bug in bugs or revisions:
        if bug not in revisions:
            raise InputError(f"Defects4J has no active bug {folder.name}-{bug}")
        traces = read_text(folder / "trigger_tests" / bug, MAX_RECORD_BYTES, errors="replace")
        triggers = tuple(dict.fromkeys(re.findall(r"^--- (\S+)", traces, re.MULTILINE)))
        checkout = f"defects4j checkout -p {folder.name} -v {bug}b -w /tmp/checkout"
        setup = f"{start}\n{checkout}\n{_FORGET_HISTORY}\ncp -R /tmp/checkout/. ."
        results = f"cat all_tests && echo '{FAILURES_FOLLOW}' && cat failing_tests"
        command = f"{start}\nrm -f all_tests failing_tests\ndefects4j test -r >&2 && {results}"
        yield Task(
            id=f"defects4j/{folder.name}-{bug}",
            language="java",
            description="These tests fail:\n" + "\n".join(triggers),
            repository=Repository(setup=setup, mounts=mounts, setup_mounts=tuple(map(str, [home, *tools]))),
            reference_patch=_reference(folder / "patches" / f"{bug}.src.patch", source_folders[revisions[bug]]),
            tests=CommandTests(
                command=command, log_parser="defects4j", fail_to_pass=triggers, pass_to_pass=(OTHER_TESTS,)
            ),
            limits=_LIMITS,
        )


def _reference(path: Path, source_folder: str) -> str | None:
    """Reverses a stored patch, which goes from the fix to the bug. Its paths have prefixes of several kinds."""

    def header(found: re.Match[str]) -> str:
        name, side = found[2].strip(), "a" if found[1] == "--- " else "b"
        start = f"/{name}".find(f"/{source_folder.strip('/')}/")
        return f"{found[1]}{side}/{name[start:] if start >= 0 else re.sub('^[ab]/', '', name)}"

    try:
        text = re.sub(r"(?m)^(diff |[Ii]ndex|====).*\n", "", read_text(path, MAX_RECORD_BYTES))
        return reverse_diff(_FILE_HEADER.sub(header, text))
    except (UnicodeError, PatchError):
        return None


def _tools(home: Path) -> tuple[list[Path], str]:
    """The user's Java and Perl modules, where the sandbox lacks them, and the shell line that selects them."""
    java_home = Path(shutil.which("java") or "/usr/bin/java").resolve().parent.parent
    # A JDK from conda lies in lib/jvm, and needs the libraries around it.
    java = java_home.parent.parent if java_home.parts[-2:] == ("lib", "jvm") else java_home
    libraries = [Path(each) for each in os.environ.get("PERL5LIB", "").split(":") if each and Path(each).exists()]
    settings = {"JAVA_HOME": java_home, "PERL5LIB": ":".join(map(str, libraries)), "TZ": "America/Los_Angeles"}
    start = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in settings.items())
    start += f' PATH={shlex.quote(f"{java_home}/bin:{home}/framework/bin")}:"$PATH"'
    return [path for path in (java, *libraries) if not path.is_relative_to("/usr")], f"export {start}"


def _without_answers(home: Path, project: Path) -> list[Path]:
    """The parts of the installation that a test run needs. The patches and the repositories hold the fixes."""
    needed = [home / "major", home / "project_repos/README"]
    needed += [home / "framework" / name for name in ("bin", "core", "lib", "util", "projects/lib")]
    needed += sorted(project.parent.glob("*.xml"))
    needed += [path for path in sorted(project.iterdir()) if path.name not in ("patches", "trigger_tests")]
    return [path for path in needed if path.exists()]
