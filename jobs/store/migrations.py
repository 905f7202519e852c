"""All that turns what an earlier release stored into today's form. The rest of `jobs` knows only today's.

Two older forms are read by layers that cannot import this one: `Task.needs_whole_suite` knows mined tasks by their
ids, and `read_factors` also looks in a model's `qlora/` folder.

`tests/test_released.py` runs these on the folders of real releases.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from repairgym.common.schema import Record
from repairgym.envs import EnvConfig
from repairgym.tasks import Task
from repairgym.tasks.fingerprints import digest_of

_Record = TypeVar("_Record", bound=Record)
_SUITE_FIELDS = "files patch fail_to_pass pass_to_pass env kind"
_FIRST_FIELDS = {
    "Task": "version id language description files reference reference_patch tests limits entry program "
    "compile_flags image repository context hint feedback",
    "Limits": "cpu_seconds wall_seconds memory_mb output_mb disk_mb processes",
    "Repository": "path commit setup requirements venv mounts",
    "Feedback": "text correct repair source",
    "StdioCase": "input output",
    "StdioTests": "kind cases compare tolerance",
    "AssertTests": "kind cases prelude setup",
    "PytestTests": f"{_SUITE_FIELDS} options activate",
    "JunitTests": f"{_SUITE_FIELDS} sources test_sources classes classpath",
    "CommandTests": f"{_SUITE_FIELDS} command report log_parser",
    "HarborTests": f"{_SUITE_FIELDS} folder",
}
"""The fields that each part of a task began with, in order. Releases up to 4ad24b3 knew a task by these alone."""


def upgrade_recipe(recipe: dict[str, Any]) -> dict[str, Any]:
    """A run's recipe.yaml has every setting of its release. One that it lacks gets the value that does as it did.

    Only a new setting whose default changes what a run does needs a line here.
    """
    for stage in recipe["stages"]:
        if stage["kind"] in ("ppo", "grpo"):
            stage.setdefault("strict", False)
        for part in (stage, *stage.get("rewards", ())):
            if part["kind"] in ("execution", "rllib"):
                part.setdefault("credit_for", "all")
    return recipe


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Release 4ad24b3 did not store which checkpoint was best. It kept the first of those with the highest score."""
    if "best_step" in manifest or not manifest.get("validations"):
        return manifest
    step, _ = max(manifest["validations"], key=lambda validation: validation[1])
    return manifest | {"best_step": step, "improved_at_step": step}


def upgrade_audit_metrics(
    metrics: dict[str, float], learned: Sequence[str], tested: Sequence[tuple[float, bool]]
) -> dict[str, float]:
    """Release c228606 did not log a step's `audit_reward`, the mean of the `learned` rewards of its tested samples.

    Unless all were tested, those that were stored stand in. `tested` has the reward of each, and whether it passed.
    """
    if "audit_reward" in metrics:
        return metrics
    names = [f"reward/{name}" for name in learned]
    num_samples = round(metrics.get("samples_per_second", 0) * metrics.get("step_seconds", 0))
    if 0 < num_samples == metrics.get("executed") and {"pass_rate", *names} <= metrics.keys():
        return metrics | {"audit_reward": sum(metrics[name] for name in names)}
    if not tested:
        return metrics
    rewards, passes = zip(*tested, strict=True)
    return metrics | {"audit_reward": fmean(rewards), "pass_rate": fmean(passes), "executed": len(tested)}


def upgrade_evaluation(settings: dict[str, Any], tasks: Sequence[Task]) -> dict[str, Any]:
    """An evaluation's settings.json. What it lacks was at its default, and it may know these tasks by another name."""
    given = {name: value for name, value in settings.items() if name in EnvConfig.model_fields}
    upgraded = settings | EnvConfig.model_validate(given).model_dump(mode="json")
    if settings.get("tasks") == first_digest_of(tasks):
        upgraded["tasks"] = digest_of(tasks)
    return upgraded


def diffs_in_place_of_tasks(evaluation: Path) -> Path | None:
    """Release c228606 did not store an evaluation's tasks, so only its predictions say what a greedy reply changed."""
    return None if (evaluation / "tasks.jsonl").exists() else evaluation / "predictions.jsonl"


def first_digest_of(tasks: Sequence[Task]) -> str:
    """The digest that evaluations stored up to release 4ad24b3."""
    records = [{name: _as_first_printed(value) for name, value in _first_fields(task).items()} for task in tasks]
    return hashlib.sha256(ascii(records).encode()).hexdigest()[:16]


def without_later_fields(record: _Record) -> _Record:
    """The task as every release reads it. A job's file of tasks is named after this, and a stored run has that name."""
    first = _first_fields(record)
    later = {name: field.default for name, field in type(record).model_fields.items() if name not in first}
    parts = {name: without_later_fields(value) for name, value in first.items() if isinstance(value, Record)}
    return record.model_copy(update=later | parts)


def _first_fields(record: Record) -> dict[str, Any]:
    return {name: getattr(record, name) for name in _FIRST_FIELDS[type(record).__name__].split()}


class _Printed(str):
    """Text that stands for a record in the `repr` of whatever holds it."""

    def __repr__(self) -> str:
        return str(self)


def _as_first_printed(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(_as_first_printed, value))
    if isinstance(value, Record):
        fields = ", ".join(f"{name}={_as_first_printed(each)!r}" for name, each in _first_fields(value).items())
        return _Printed(f"{type(value).__name__}({fields})")
    return value
