"""The names that are written to disk. To rename or drop one, a release needs a migration."""

import dataclasses
from typing import Any

from repairgym.actors.group import SampleReport
from repairgym.jobs.store.migrations import first_digest_of
from repairgym.jobs.store.results import verdict_row
from repairgym.jobs.training.stages.candidates import Candidate, Candidates
from repairgym.jobs.training.state import TrainState
from repairgym.rewards.attempt import Credit
from repairgym.rewards.models.examples import PatchExample, SpanExample, TaskExamples
from repairgym.rewards.models.model_card import ModelCard
from repairgym.tasks.fingerprints import digest_of
from repairgym.tasks.histories.records import Pair, Problem
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Frame, TestResult, Verdict

RECORDS = {
    "manifest.json": TrainState,
    "samples.jsonl": SampleReport,
    "samples.jsonl credits": Credit,
    "candidates.jsonl": Candidates,
    "candidates.jsonl samples": Candidate,
    "train.jsonl": TaskExamples,
    "train.jsonl patches": PatchExample,
    "train.jsonl patches spans": SpanExample,
    "model-card": ModelCard,
    "pairs.jsonl": Pair,
    "problems.jsonl": Problem,
    "results.jsonl tests frames": Frame,
}
TESTS = [
    {"kind": "asserts", "cases": ["assert x"]},
    {"kind": "stdio", "cases": [{"input": "", "output": ""}]},
    {"kind": "pytest", "files": {"test_x.py": ""}},
    {"kind": "junit", "files": {"XTest.java": ""}},
    {"kind": "command", "command": "true"},
]


def stored_names() -> dict[str, str | None]:
    """Each field of each stored record, and the digests by which evaluations know a task of each kind."""
    row = verdict_row(
        Verdict("failed", (TestResult("t", "failed", 0, "m", (Frame("p", 1, "f"),), {"p": [1]}),), "m", "v")
    )
    names = [f"{file} {field}" for file, record in RECORDS.items() for field in _fields(record)]
    names += [*(f"results.jsonl {key}" for key in row), *(f"results.jsonl tests {key}" for key in row["tests"][0])]
    digests: dict[str, str | None] = {}
    for task in map(_task, TESTS):
        digests[f"task-digest {task.tests.kind}"] = first_digest_of([task])
        digests[f"task-digest-2 {task.tests.kind}"] = digest_of([task])
    return dict.fromkeys(names) | digests


def _fields(record: Any) -> list[str]:
    is_dataclass = dataclasses.is_dataclass(record)
    return [field.name for field in dataclasses.fields(record)] if is_dataclass else list(record.model_fields)


def _task(tests: dict[str, Any]) -> Task:
    more: dict[str, Any] = {"language": "java" if tests["kind"] == "junit" else "python"}
    if tests["kind"] == "command":
        more |= {"repository": {"path": "/project"}, "feedback": [{"text": "Look.", "correct": True}]}
    return Task(id="t", files={"main.py": ""}, tests=tests, **more)
