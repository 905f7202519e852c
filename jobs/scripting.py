"""The Python API: the names that `import repairgym` gives. Some are imported here only for that."""

import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from repairgym.cluster.errors import ClusterError, Refused
from repairgym.common import InfrastructureError, InputError
from repairgym.common.schema import explain
from repairgym.envs import RepairEnv  # noqa: F401
from repairgym.rewards import Attempt, Credit  # noqa: F401
from repairgym.tasks import Patch, Submission, Task, Verdict, load_tasks, read_reply, sources  # noqa: F401

if TYPE_CHECKING:
    import gymnasium


def save_tasks(path: str | Path, tasks: Iterable[Task]) -> None:
    """Writes JSON Lines, which every command and recipe reads."""
    sources.save_tasks(Path(path).expanduser(), tasks)


def grade(
    tasks: Iterable[Task],
    repairs: Iterable[str | Mapping[str, str]],
    *,
    sandbox: Mapping[str, Any] | None = None,
    address: str | None = None,
) -> list[Verdict]:
    """Runs each task's tests on the repair beside it: a model's reply, a diff, or the new text of some files."""
    from repairgym.jobs.evaluation.grade import grade_all
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.sandbox import SandboxConfig

    if any(isinstance(each, str | Path | Mapping | Task) for each in (tasks, repairs)):
        raise InputError("expected a list of tasks, as from load_tasks, and a list of repairs")
    tasks, repairs = list(tasks), list(repairs)
    if len(tasks) != len(repairs):
        raise InputError(f"expected a repair for each of the {len(tasks)} tasks, got {len(repairs)}")
    submissions = list(map(_submission, tasks, repairs))
    with _public_errors(), open_grader(SandboxConfig.model_validate(sandbox or {}), tasks, address) as grader:
        return grade_all(submissions, grader, "grading")


def make_env(tasks: str | Path, **settings: Any) -> "gymnasium.Env[str, str]":
    """A Gymnasium environment whose actions are repairs or, with an `editor`, feedback."""
    import gymnasium

    name = "Feedback" if "editor" in settings else "Repair"
    with _public_errors():
        return gymnasium.make(f"repairgym.jobs.gym:RepairGym/{name}-v0", tasks=tasks, **settings)


def train(
    recipe: str | Path | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    stage: str | None = None,
    rerun: bool = False,
) -> dict[str, Any]:
    """Runs or resumes a recipe, given by name, as a file or as its settings, and returns its summary."""
    from repairgym.jobs.recipes.loading import load_recipe, overridden
    from repairgym.jobs.recipes.schema import Recipe
    from repairgym.jobs.training import train as job

    changes = [f"{key}={value if key == 'run_dir' else _as_json(value)}" for key, value in (overrides or {}).items()]
    if isinstance(recipe, Mapping):
        loaded = overridden(Recipe, json.loads(_as_json(dict(recipe))), changes, "the recipe")
    else:
        loaded = load_recipe(recipe, changes)
    with _public_errors():
        return job.train(loaded, stage=stage, rerun=rerun)


def _submission(task: object, repair: object) -> Submission:
    if not isinstance(task, Task):
        raise InputError(f"expected a Task, got {type(task).__name__}")
    if isinstance(repair, str):
        return Submission(task, read_reply(repair, task.shown).patch)
    if isinstance(repair, Mapping) and all(isinstance(each, str) for pair in repair.items() for each in pair):
        return Submission(task, Patch.from_files(repair))
    raise InputError(f"the repair of {task.id} is neither text nor the text of each path, but {repair!r:.80}")


def _as_json(settings: object) -> str:
    def plain(value: object) -> str:
        if isinstance(value, os.PathLike):
            return str(os.fspath(value))
        if callable(value):
            return _reference(value)
        raise InputError(f"a recipe cannot hold {value!r:.80}")

    return json.dumps(settings, default=plain, ensure_ascii=False)


def _reference(function: object) -> str:
    """Names a function as `module:name`, by which workers import it. To them, a script is a module too."""
    name, module = getattr(function, "__qualname__", ""), sys.modules.get(getattr(function, "__module__", ""))
    if getattr(module, name, None) is not function or not (file := getattr(module, "__file__", None)):
        raise InputError(f"the workers cannot import {function!r}; define it at the top level of a file")
    found_as = module.__spec__.name if module and module.__spec__ else Path(file).stem
    return f"{found_as}:{name}"


@contextlib.contextmanager
def _public_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InputError(explain(error)) from None
    except Refused as error:
        raise InputError(str(error)) from None
    except ClusterError as error:
        raise InfrastructureError(str(error)) from error
