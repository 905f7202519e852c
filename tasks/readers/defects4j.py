"""Defects4J, through its own `defects4j` command, which checks each bug out and describes it."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from repairgym.common import InfrastructureError, InputError, cache_folder, reraise
from repairgym.tasks.task import JunitTests, Limits, Repository, Task

_COMMAND_SECONDS = 1800
_TIME_ZONE = {"TZ": "America/Los_Angeles"}


def defects4j_tasks(project: str, bugs: list[str]) -> Iterator[Task]:
    """Yields a task for each of `bugs`, or by default for each active bug. The project `all` means every project."""
    if shutil.which("defects4j") is None:
        raise InputError("the `defects4j` command is not on PATH: install Defects4J first")
    if not project.isalnum() or not all(bug.isdecimal() for bug in bugs):
        raise InputError("expected defects4j:PROJECT or defects4j:PROJECT:1,2,3")
    for name in _run("defects4j", "pids").split() if project == "all" else [project]:
        for bug in bugs or _run("defects4j", "bids", "-p", name).split():
            yield _task(name, bug)


def _task(project: str, bug: str) -> Task:
    folder = cache_folder() / "defects4j" / f"{project}-{bug}"
    done = folder.with_suffix(".ready")
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        _run("defects4j", "checkout", "-p", project, "-v", f"{bug}b", "-w", str(folder))
        done.touch()

    def export(name: str) -> str:
        return _run("defects4j", "export", "-p", name, "-w", str(folder)).strip()

    sources, buggy, fixed = export("dir.src.classes"), *(f"D4J_{project}_{bug}_{v}_VERSION" for v in ("BUGGY", "FIXED"))
    jars = [Path(entry) for entry in export("cp.test").split(":") if entry.endswith(".jar") and Path(entry).exists()]
    outside = [str(jar) for jar in jars if not jar.is_relative_to(folder)]
    own = [str(jar.relative_to(folder)) for jar in jars if jar.is_relative_to(folder)]
    triggers = tuple(export("tests.trigger").split())
    return Task(
        id=f"defects4j/{project}-{bug}",
        language="java",
        description="These tests fail:\n" + "\n".join(triggers),
        repository=Repository(path=str(folder), commit=buggy, mounts=tuple(outside)),
        reference_patch=_run("git", "-C", str(folder), "diff", "--no-ext-diff", buggy, fixed, "--", sources),
        tests=JunitTests(
            fail_to_pass=triggers,
            classes=tuple(export("tests.relevant").split()),
            sources=(sources,),
            test_sources=(export("dir.src.tests"),),
            classpath=(*JunitTests().classpath, *outside, *own),
            env=_TIME_ZONE,
        ),
        compile_flags=("-source", "8", "-target", "8", "-encoding", "ISO-8859-1"),
        limits=Limits(cpu_seconds=120, memory_mb=2048),
    )


def _run(*command: str) -> str:
    with reraise(InfrastructureError, "Defects4J failed", subprocess.TimeoutExpired):
        result = subprocess.run(command, capture_output=True, env=os.environ | _TIME_ZONE, timeout=_COMMAND_SECONDS)
    if result.returncode != 0:
        raise InputError(f"`{' '.join(command)}` failed: {result.stderr.decode(errors='replace')[-1000:].strip()}")
    return result.stdout.decode("utf-8", "surrogateescape")
