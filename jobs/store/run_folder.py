"""A run's folder: what is stored where, and what counts as finished."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from repairgym.cluster.session import job_id
from repairgym.common import InputError, as_input_error, copy_folder, is_remote, local_copy, write_whole
from repairgym.common.schema import explain, validating
from repairgym.common.yaml_text import parse_yaml
from repairgym.envs import EnvConfig
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.recipes.stages import BASE
from repairgym.jobs.store import migrations
from repairgym.jobs.store.folders import delete, exclusive_folder, read_json, write_json
from repairgym.jobs.store.jsonl import JsonlStore
from repairgym.jobs.store.mirror import Mirror
from repairgym.jobs.store.resuming import CHECKPOINT_LAYOUT, StoredWork

PROMPTING_FILE = "repairgym.json"
MARKER = ".repairgym-run"
FOLDER_LINE = "Run folder: "
"""`jobs fetch` finds a job's folder by this line of its log."""


class RunFolder:
    """The files of one run. Its paths are the driver's; other nodes get `where(path)`, which may be a URI."""

    def __init__(self, run_dir: str | Path) -> None:
        self.location = locate(run_dir)
        self.path = copy_folder(self.location, "runs") if is_remote(self.location) else Path(self.location)
        self._mirror = Mirror(self.location, self.path) if is_remote(self.location) else None
        self._published: str | None = None
        self.marker = self.path / MARKER
        self.recipe = self.path / "recipe.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.audit = self.path / "audit.jsonl"
        self.summary = self.path / "summary.json"
        self.training_tasks = self.path / "tasks.jsonl"
        self.validation_tasks = self.path / "validation.jsonl"

    def eval_folder(self, benchmark: str | None = None) -> Path:
        return self.path / "eval" / (benchmark or "")

    def stage_folder(self, stage: str) -> Path:
        return self.path / "stages" / stage

    def model_of(self, stage: str) -> Path:
        return self.stage_folder(stage) / "model"

    def adapter_of(self, stage: str) -> Path:
        return self.stage_folder(stage) / "adapter"

    def checkpoint_at(self, stage: str, step: int) -> Path:
        return self.stage_folder(stage) / "checkpoints" / f"step-{step:08}"

    def rows(self, stage: str, name: str, *more_keys: str) -> JsonlStore:
        """One of a stage's files of costly results, by their tasks."""
        return JsonlStore(self.stage_folder(stage) / f"{name}.jsonl", "task_id", *more_keys)

    def where(self, path: Path) -> str:
        return f"{self.location}/{path.relative_to(self.path)}"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with (
            exclusive_folder(self.path, marker=MARKER, kind="a run folder", name=self.location),
            self._mirror.opened(MARKER) if self._mirror else contextlib.nullcontext(),
        ):
            yield

    def push(self) -> None:
        """Lets other nodes see what the driver has written."""
        if self._mirror:
            self._mirror.push()

    def remove(self, path: Path) -> None:
        if self._mirror:
            self._mirror.remove(str(path.relative_to(self.path)))
        delete(path)

    def resumed(self, recipe: Recipe, discarded: list[str]) -> Recipe:
        """The recipe to go on with. It has the stored value of each default on which the work that is kept rests."""
        if not self.recipe.exists():
            return recipe
        work = self._stored_work(discarded)
        if recipe.gpus is not None and work.needs_checkpoint:
            recipe = _with_layout_of(work.recipe, recipe)
        return work.fill_defaults(recipe)

    def adopt(self, recipe: Recipe, discarded: list[str]) -> None:
        """Stores the recipe that `resumed` gave, and deletes the work that is `discarded` or that nothing rests on."""
        if self.recipe.exists() and not self._stored_work(discarded).begun:
            for stale in (self.training_tasks, self.validation_tasks, self.eval_folder(), self.stage_folder(BASE)):
                self.remove(stale)
        if discarded:
            self.remove(self.path / "model")
        for name in discarded:
            self.remove(self.stage_folder(name))
        self.store_recipe(recipe)

    def store_recipe(self, recipe: Recipe) -> None:
        write_whole(self.recipe, [yaml.safe_dump(recipe.as_stored(), sort_keys=False)])
        self.push()

    def result(self, stage: str) -> dict[str, Any] | None:
        """A stage's `result.json`, which exists once the stage has finished."""
        return read_json(self.stage_folder(stage) / "result.json")

    def finish(self, stage: str, result: dict[str, Any]) -> None:
        write_json(self.stage_folder(stage) / "result.json", result)
        self.push()

    def checkpoint(self, stage: str) -> tuple[Path, dict[str, Any]] | None:
        """The folder and manifest of the stage's latest complete checkpoint."""
        manifests = sorted(self.stage_folder(stage).glob("checkpoints/step-*/manifest.json"))
        if not manifests:
            return None
        return manifests[-1].parent, migrations.upgrade_manifest(read_json(manifests[-1]) or {})

    @contextlib.contextmanager
    def new_checkpoint(
        self, stage: str, step: int, manifest: dict[str, Any], kept: Iterable[int | None] = ()
    ) -> Iterator[str]:
        """Yields where to save it. Once it is whole, older ones go, except those of the `kept` steps."""
        folder = self.checkpoint_at(stage, step)
        self.remove(folder)
        try:
            yield self.where(folder)
            write_json(folder / "manifest.json", manifest)
        except BaseException:
            with contextlib.suppress(OSError):
                self.remove(folder)
            raise
        self.push()
        remote = self._mirror.bucket.listing(f"stages/{stage}/checkpoints") if self._mirror else {}
        stored = {*folder.parent.iterdir(), *(folder.with_name(name.split("/")[3]) for name in remote)}
        for other in stored - {folder, *(self.checkpoint_at(stage, each) for each in kept if each)}:
            self.remove(other)

    def publish_model(self, stage: str) -> None:
        """Makes `model/` the model of this stage."""
        if self._mirror is None:
            partial, final = self.path / ".model.partial", self.path / "model"
            shutil.rmtree(partial, ignore_errors=True)
            shutil.copytree(self.model_of(stage), partial, copy_function=_link_or_copy)
            shutil.rmtree(final, ignore_errors=True)
            partial.rename(final)
        elif self._published != stage:
            self._mirror.remove("model")
            for name in self._mirror.bucket.listing(f"stages/{stage}/model"):
                self._mirror.bucket.copy(name, name.removeprefix(f"stages/{stage}/"))
            self._published = stage

    def _has_work(self, stage: str) -> bool:
        has_rows = any(path.stat().st_size for path in self.stage_folder(stage).glob("*.jsonl"))
        return has_rows or self.result(stage) is not None or self.checkpoint(stage) is not None

    def _stored_work(self, discarded: list[str]) -> StoredWork:
        data = parse_yaml(self.recipe.read_bytes(), str(self.recipe))
        with as_input_error(f"{self.recipe} is damaged", LookupError, TypeError), validating(self.recipe):
            stored = Recipe.model_validate(migrations.upgrade_recipe(data))
        begun = [name for name in (BASE, *stored.named_stages) if name not in discarded and self._has_work(name)]
        finished = [name for name in begun if self.result(name) is not None]
        needs_checkpoint = any(self.checkpoint(name) for name in begun if name not in finished)
        return StoredWork(self.location, stored, begun, finished, needs_checkpoint)


def locate(run_dir: str | Path) -> str:
    """Resolves `run_dir`. A Ray job's working directory does not last, so there it is relative to cluster storage."""
    if not is_remote(run_dir) and not Path(run_dir).expanduser().is_absolute() and job_id():
        run_dir = f"{(os.environ.get('REPAIRGYM_STORAGE') or '~/repairgym').rstrip('/')}/{Path(run_dir)}"
    return str(run_dir).rstrip("/") if is_remote(run_dir) else str(Path(run_dir).expanduser().resolve())


def trained_env(model: str | None, usual_format: str = "whole", **settings: object) -> EnvConfig:
    """The prompt settings that a model was trained with, if its folder has them, overridden by `settings`."""
    trained: dict[str, Any] = {}
    if model is not None and "@http://" not in model and "@https://" not in model:  # An endpoint has no folder.
        trained = read_json(Path(local_copy(model, weights=False), PROMPTING_FILE)) or {}
    place, trained_agent = f"{model}/{PROMPTING_FILE}", trained.get("agent") or {}
    if "entry_point" in trained:
        raise InputError(f"{place}: a model may not name code to run; remove its entry_point")
    if any(":" in str(trained_agent.get(key)) for key in ("tools", "external")):
        raise InputError(f"{place}: a model may not name code to run; remove its own tools or agent")
    given = {name: value for name, value in settings.items() if value is not None}
    agent = given.get("agent")
    if isinstance(agent, dict):
        given["agent"] = trained_agent | agent
    try:
        return EnvConfig.model_validate({"reply_format": usual_format, **trained, **given})
    except ValidationError as error:
        raise InputError(f"{place}: {explain(error)}" if trained else explain(error)) from None


def _with_layout_of(stored: Recipe, recipe: Recipe) -> Recipe:
    """Stops `gpus` from choosing another layout for the learner than its checkpoint needs."""
    keys = [f"learner.{name}" for name in CHECKPOINT_LAYOUT]
    if stored.is_set("learner.gpus") and not stored.learner.gpus:  # It was on the CPU.
        keys.append("learner.gpus")
    return recipe.with_settings({key: stored.section(key) for key in keys if not recipe.is_set(key)}, validate=False)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
