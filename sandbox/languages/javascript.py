"""JavaScript, on Node.js."""

import json

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.command import HARNESS, ROOT, Command
from repairgym.sandbox.container import guest_source
from repairgym.sandbox.reports import Harness
from repairgym.tasks.task import AssertTests

TOOLS = ("node",)
_RUNTIME_MB = 96


def program(candidate: Candidate) -> Command:
    entry = f"{ROOT}/{candidate.task.entry_path}"
    candidate.build(Command(argv=("node", "--check", entry)))
    return Command(argv=(*_node(candidate), entry), runtime_mb=_RUNTIME_MB)


def asserts(candidate: Candidate, tests: AssertTests) -> Harness:
    job = {"entry": f"{ROOT}/{candidate.task.entry_path}", "prelude": tests.prelude, "setup": tests.setup}
    script, job_file = f"{HARNESS}/harness.js", f"{HARNESS}/job.json"

    def harness(done: list[str]) -> Command:
        cases = [(str(number), case) for number, case in enumerate(tests.cases) if str(number) not in done]
        files = {script: guest_source("harness.js"), job_file: json.dumps({**job, "cases": cases})}
        return Command(argv=(*_node(candidate), script, job_file), files=files, runtime_mb=_RUNTIME_MB)

    return harness


def _node(candidate: Candidate) -> tuple[str, ...]:
    return "node", f"--max-old-space-size={candidate.task.limits.memory_mb}"
