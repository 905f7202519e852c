"""`repairgym grade`, start-up included and with its cache off, against other ways to run the same programs.

The programs are HumanEvalFix's references, each made distinct by a comment. All contenders run as many at a time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from repairgym.common.rows import read_rows, write_rows
from repairgym.tasks.sources import load_tasks
from repairgym.tasks.task import Task

SLOTS = len(os.sched_getaffinity(0))
PYTHON = os.path.realpath(sys.executable)
BARE_FORK = """
import os, sys, typing, collections, math, re, string, random, copy, json
for source in json.load(sys.stdin):
    if not (pid := os.fork()):
        exec(source, {})
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0
"""


def variants(tasks: Sequence[Task], count: int, comment: str) -> list[tuple[Task, str]]:
    chosen = (tasks[number % len(tasks)] for number in range(count))
    return [(task, f"{task.reference[task.entry_path]}\n{comment} {number}\n") for number, task in enumerate(chosen)]


def rate(count: int, work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return count / (time.perf_counter() - began)


def each(work: Callable[[str], object], items: Sequence[str]) -> None:
    with ThreadPoolExecutor(SLOTS) as threads:
        list(threads.map(work, items))


def run(*command: object, **options: object) -> None:
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **options)


def ours(source: Path, programs: list[tuple[Task, str]], *options: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        predictions, out = Path(folder, "predictions.jsonl"), Path(folder, "results.jsonl")
        write_rows(predictions, ({"task_id": task.id, "files": {task.entry_path: code}} for task, code in programs))
        command = [Path(sys.executable).with_name("repairgym"), "grade", source, predictions, "--out", out]
        speed = rate(len(programs), lambda: run(*command, "--no-cache", "--slots", SLOTS, *options))
        assert [row.fields["status"] for row in read_rows(out)] == ["passed"] * len(programs)
    return speed


def whole(programs: list[tuple[Task, str]]) -> list[str]:
    """The others are spared the common imports that the benchmark's harness adds, and ours runs."""
    return [f"{code}\n{task.tests.cases[0]}" for task, code in programs]


def docker_exec(image: str, sources: list[str]) -> None:
    start = ["docker", "run", "--detach", "--rm", "--network=none", image, "sleep", "3600"]
    container = subprocess.check_output(start, text=True).strip()
    try:
        each(lambda source: run("docker", "exec", container, "python3", "-I", "-c", source), sources)
    finally:
        run("docker", "rm", "--force", container)


def javac_then_java(source: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "Main.java").write_text(source)
        run("javac", "Main.java", cwd=folder)
        run("java", "Main", cwd=folder)


def python_rates(source: Path, count: int, num_slow: int, image: str | None) -> dict[str, float]:
    programs = variants(load_tasks(source), count, "#")
    sources = whole(programs)
    shares = [json.dumps(sources[slot::SLOTS]) for slot in range(SLOTS)]
    rates = {
        "bubblewrap": ours(source, programs),
        # -S keeps whatever the host has installed from slowing the interpreter's start.
        "subprocess": rate(count, lambda: each(lambda code: run(PYTHON, "-I", "-S", "-c", code), sources)),
        "bare_fork": rate(count, lambda: each(lambda share: run(PYTHON, "-ISc", BARE_FORK, input=share), shares)),
    }
    if image is not None:
        rates["docker"] = ours(source, programs, "--image", image)
        rates["docker_exec"] = rate(len(sources[:num_slow]), lambda: docker_exec(image, sources[:num_slow]))
    return rates


def java_rates(source: Path, count: int, num_slow: int) -> dict[str, float]:
    programs = variants(load_tasks(source), count, "//")
    sources = whole(programs[:num_slow])
    return {
        "java": ours(source, programs),
        "javac_then_java": rate(len(sources), lambda: each(javac_then_java, sources)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("humanevalpack", type=Path, help="a folder that holds python/ and java/")
    parser.add_argument("--image", help="a Docker image with Python; without one, Docker is left out")
    parser.add_argument("--python", type=int, default=3280, help="how many Python programs")
    parser.add_argument("--java", type=int, default=656, help="how many Java programs")
    parser.add_argument("--slow", type=int, default=164, help="how many of them `docker exec` and javac get")
    options = parser.parse_args()
    rates = python_rates(options.humanevalpack / "python", options.python, options.slow, options.image)
    rates |= java_rates(options.humanevalpack / "java", options.java, options.slow)
    for name, speed in rates.items():
        print(f"{name:16}{speed:8.1f} programs a second, {SLOTS} at a time")
    pairs = [(ours, other) for ours in ("bubblewrap", "docker") for other in ("subprocess", "docker_exec")]
    pairs = [(ours, other) for ours, other in [*pairs, ("java", "javac_then_java")] if {ours, other} <= rates.keys()]
    print(json.dumps({f"{ours}_over_{other}": round(rates[ours] / rates[other], 2) for ours, other in pairs}))
