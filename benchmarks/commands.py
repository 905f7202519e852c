"""Times the commands that users run, each on a small and a large input, from the start of its process to its end.

PROJECT is a git repository of Python with pytest tests. The caches start empty, so the first command that needs the
project's environment pays for it. The model is tiny, which leaves our own costs. A command that takes long on its large
input is started once more, and sent SIGTERM halfway. `export` pushes to a stand-in for the Hub, on loopback.
Left out is `demo`, which trains a real model.
Processor time is that on the large input, and omits what a cluster's own processes use.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from projects import processor_seconds
from startup import RECIPE

from repairgym.tasks import Feedback, load_tasks, save_tasks
from repairgym.tasks.suites.micro import micro_tasks

LONG_SECONDS, LATEST_SIGNAL_SECONDS, DEADLINE_SECONDS = 5, 10, 900
MODEL = "--max-prompt-tokens 1024 --max-reply-tokens 16"
FIX = f"--model train-40/model --rounds 1 --samples 2 {MODEL}"
AT = "--address http://127.0.0.1:{dashboard}"


@dataclass(frozen=True)
class Case:
    """A command with `{size}` for its input, and `{out}` for a new path.

    It may also have `{project}`, `{port}`, `{dashboard}`, and `{job}` for the job that was submitted last.
    """

    command: str
    sizes: tuple[int | str, ...] = ("",)
    unit: str = ""
    """What the sizes count."""
    until: str | None = None
    """For a server, what it prints when it is ready."""
    statuses: tuple[int, ...] = (0,)
    may_repeat: bool = True
    needs: str | None = None
    """The name of the earlier case that makes its input."""
    prepares: str | None = None
    """If it is there only for later cases, the name by which they need it."""

    @property
    def name(self) -> str:
        if self.prepares:
            return self.prepares
        words = self.command.split()
        name = words[:2] if words[0] in ("tasks", "cluster", "jobs") else words[:1]
        return " ".join([*name, "--dry-run"] if "--dry-run" in words else name)


CASES = [
    Case("--help"),
    Case("doctor", statuses=(0, 1)),
    Case("tasks convert {size}.jsonl --out {out}.jsonl", (20, 20_000), "functions"),
    Case("tasks split {size}.jsonl --out {out}", (20, 20_000), "functions"),
    Case("tasks show {size}.jsonl", (20, 20_000), "functions"),
    Case("tasks check {size}.jsonl", (20, 1000), "functions"),
    Case("tasks describe {size}.jsonl --out {out}.jsonl", (20, 1000), "functions"),
    Case("tasks pairs log-{size}.jsonl --problems problems.jsonl --out {out}", (20, 1000), "pairs"),
    Case(
        "tasks add-tests tasks-pairs-{size} --per-problem 2",
        (20, 1000),
        "pairs, 2 tests each",
        may_repeat=False,  # It would find its work done.
        needs="tasks pairs",
    ),
    Case("tasks inject {project} --limit {size} --out {out}.jsonl", (2, 24), "repository bugs"),
    Case("tasks mine {project} --limit {size} --out {out}.jsonl", (1, 4), "commits"),
    Case("tasks prepare tasks-inject-{size}.jsonl", (2, 24), "repository bugs", needs="tasks inject"),
    Case("grade {size}.jsonl --reference --out {out}.jsonl", (20, 1000), "functions"),
    Case(
        "grade tasks-inject-{size}.jsonl --reference --out {out}.jsonl",
        (2, 24),
        "repository bugs",
        needs="tasks inject",
    ),
    Case("train recipe.yaml tasks.train={size}.jsonl --dry-run", (40, 20_000), "functions"),
    Case("train recipe.yaml tasks.train={size}.jsonl run_dir={out}", (40, 20_000), "functions, 3 steps"),
    Case(f"eval train-40/model {{size}}.jsonl --out {{out}} {MODEL}", (20, 1000), "functions", needs="train"),
    Case(f"fix {{size}} --test pytest {FIX}", ("function", "repository"), statuses=(0, 1), needs="train"),
    Case(
        f"tasks add-feedback {{size}}.jsonl --model train-40/model --out {{out}}.jsonl {MODEL}",
        (20, 1000),
        "functions",
        needs="train",
    ),
    Case(
        f"reward-accuracy feedback-{{size}}.jsonl --editor train-40/model --out {{out}} {MODEL}",
        (20, 1000),
        "functions",
        needs="train",
    ),
    Case("export train-40 team/model", needs="train"),
    Case("report eval-{size} --out {out}.html", (20, 1000), "samples", needs="eval"),
    Case("compare eval-{size} eval-{size}", (20, 1000), "samples", needs="eval"),
    Case("serve --port {port} --tasks {size}.jsonl", (20, 20_000), "functions", until="Serving on"),
    Case("cluster up --port {port} --dashboard-port {dashboard} --storage storage", may_repeat=False),
    Case(f"cluster status {AT}", needs="cluster up"),
    Case(
        f"submit recipe.yaml tasks.train={{size}}.jsonl run_dir={{out}} --follow {AT}",
        (40, 20_000),
        "functions, 3 steps",
        may_repeat=False,  # A signal would end only the following of the log.
        needs="cluster up",
    ),
    Case(f"jobs list {AT}", needs="submit"),
    Case(f"jobs status {{job}} {AT}", needs="submit"),
    Case(f"jobs logs {{job}} {AT}", needs="submit"),
    Case(f"jobs fetch submit-{{size}} --out {{out}} {AT}", (40, 20_000), "functions, 3 steps", needs="submit"),
    Case(
        f"submit recipe.yaml tasks.train=40.jsonl stages.ppo.steps=100000 run_dir=long --follow {AT}",
        until="base: held-out",
        needs="cluster up",
        prepares="a running job",
    ),
    Case(f"scale executors 2 {AT}", may_repeat=False, needs="a running job"),
    Case(f"jobs stop {{job}} {AT}", may_repeat=False, needs="a running job"),
    Case("cluster down", may_repeat=False, needs="cluster up"),
]


@dataclass(frozen=True)
class Timing:
    """The seconds of one command."""

    wall: float
    processor: float
    first_output: float
    stop: float | None
    output: str


def run(line: str, case: Case, signal_after: float | None = None) -> Timing:
    command, log = [sys.executable, "-m", "repairgym.jobs.cli.main", *shlex.split(line)], Path("log")
    began, used, first_output = time.monotonic(), processor_seconds(), None
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while process.poll() is None and not (case.until and case.until in log.read_text()):
                seconds = time.monotonic() - began
                if first_output is None and log.stat().st_size:
                    first_output = seconds
                if seconds > (signal_after or DEADLINE_SECONDS):
                    break
                time.sleep(0.02)
            wall, processor, status = time.monotonic() - began, processor_seconds() - used, process.poll()
        finally:
            process.terminate()
    if status not in case.statuses and not (status is None and (signal_after or case.until)):
        sys.exit(f"`repairgym {line}` ended with {status}:\n{log.read_text()}")
    stop = time.monotonic() - began - wall if status is None else None
    return Timing(wall, processor, first_output or wall, stop, log.read_text())


def write_inputs() -> None:
    tasks = micro_tasks(20_000)
    for count in (20, 40, 1000, 20_000):
        save_tasks(Path(f"{count}.jsonl"), tasks[:count])
    feedback = (Feedback(text="Use the right operator.", correct=True), Feedback(text="Return 0.", correct=False))
    with_feedback = [task.model_copy(update={"feedback": feedback}) for task in tasks[:1000]]
    for count in (20, 1000):
        save_tasks(Path(f"feedback-{count}.jsonl"), with_feedback[:count])
    stages = [RECIPE["stages"][0] | {"steps": 3}]
    Path("recipe.yaml").write_text(json.dumps(RECIPE | {"stages": stages}))
    problems, log = [], []
    for number in range(1000):
        cases = [{"input": f"{n}\n", "output": f"{n + number}\n"} for n in (0, 10, 1000)]
        problems.append(
            {"id": f"p{number}", "description": f"Add {number}.", "tests": {"kind": "stdio", "cases": cases}}
        )
        for order, verdict in enumerate(("Wrong Answer", "Accepted")):
            code = f"print(int(input()) + {number + 1 - order})\n"
            row = {"problem": f"p{number}", "author": "a", "order": order, "language": "python"}
            log.append(row | {"code": code, "verdict": verdict})
    for name, rows in {"problems": problems, "log-20": log[:40], "log-1000": log}.items():
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Path("function").mkdir()
    Path("function/main.py").write_text(tasks[0].files["main.py"])
    Path("function/test_main.py").write_text(f"from main import f\ndef test_f():\n    {tasks[0].tests.cases[0]}\n")


def write_buggy_project(project: Path) -> None:
    subprocess.run(["git", "clone", "--quiet", project, "repository"], check=True)
    for path, text in load_tasks("tasks-inject-2.jsonl")[0].files.items():
        Path("repository", path).write_text(text)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Hub(BaseHTTPRequestHandler):
    """Takes any upload, and keeps nothing. One answer has the fields of all the requests that `export` makes."""

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        asked = json.loads(body)["files"] if "/preupload/" in self.path else []
        url = f"{os.environ['HF_ENDPOINT']}/team/model"
        fields = {"id": "team/model", "private": True, "url": url, "commitUrl": f"{url}/commit/1", "commitOid": "1"}
        files = [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in asked]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(fields | {"files": files}).encode())

    do_GET = do_POST

    def log_message(self, *arguments: object) -> None:
        pass


@contextlib.contextmanager
def local_hub() -> Iterator[None]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["HF_ENDPOINT"], os.environ["HF_TOKEN"] = f"http://127.0.0.1:{server.server_port}", "none"
        os.environ["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"
        yield
        server.shutdown()


def line_of(case: Case, size: int | str, values: dict[str, object], suffix: str = "") -> str:
    return case.command.format(size=size, out=f"{case.name.replace(' ', '-')}-{size}{suffix}", **values)


def row(case: Case, timings: list[Timing], values: dict[str, object]) -> str:
    last, stop = timings[-1], timings[-1].stop
    if stop is None and last.wall > LONG_SECONDS and case.may_repeat:
        line = line_of(case, case.sizes[-1], values, "-stopped")
        stop = run(line, case, min(last.wall / 2, LATEST_SIGNAL_SECONDS)).stop
    sizes = " and ".join(f"{size:,}" if isinstance(size, int) else size for size in case.sizes)
    large = last.wall if len(timings) > 1 else None
    seconds = (timings[0].wall, large, last.processor, max(each.first_output for each in timings), stop)
    cells = ("" if each is None else f"{each:.1f}" for each in seconds)
    return f"| `{case.name}` | {f'{sizes} {case.unit}'.strip()} | {' | '.join(cells)} |"


def with_needs(names: list[str]) -> list[Case]:
    """The cases of these names, and all that make their inputs."""
    needed = set(names)
    if "fix" in needed:
        needed.add("tasks inject")
    for case in reversed(CASES):
        if case.name in needed and case.needs:
            needed.add(case.needs)
    return [case for case in CASES if case.name in needed]


def main(project: Path, only: list[str]) -> None:
    values = {"project": shlex.quote(str(project := project.resolve())), "port": free_port(), "dashboard": free_port()}
    print("| Command | Inputs | Small, s | Large, s | Processor time, s | First output, s | To stop, s |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="repairgym-commands-") as folder, contextlib.chdir(folder), local_hub():
        os.environ["REPAIRGYM_CACHE"] = f"{folder}/cache"
        write_inputs()
        try:
            for case in with_needs(only):
                if case.name == "fix":
                    write_buggy_project(project)
                timings = [run(line_of(case, size, values), case) for size in case.sizes]
                if submitted := re.search(r"/#/jobs/(\S+)", timings[-1].output):
                    values["job"] = submitted[1]
                if case.name in only:
                    print(row(case, timings, values), flush=True)
        finally:
            run("cluster down", CASES[-1])  # It stops only what is recorded in this cache.


if __name__ == "__main__":
    names = list(dict.fromkeys(case.name for case in CASES if not case.prepares))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument(
        "--only", action="append", choices=names, metavar="COMMAND", help="time this; what it needs runs untimed"
    )
    options = parser.parse_args()
    main(options.project, options.only or names)
