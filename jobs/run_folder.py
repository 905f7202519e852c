"""A run's folder: what is stored where, and what counts as finished."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from repairgym.envs.config import EnvConfig
from repairgym.jobs.folders import exclusive_folder, read_json, write_json
from repairgym.jobs.recipe import BASE, Recipe
from repairgym.jobs.recipe_files import load_recipe
from repairgym.tasks.errors import InputError
from repairgym.tasks.rows import write_whole
from repairgym.tasks.schema import explain

PROMPTING_FILE = "repairgym.json"
_FREE_TO_CHANGE: dict[str, Any] = {
    **dict.fromkeys(["checkpoint_every", "max_dropped_share", "max_logprob_gap"], True),
    "audit": {"share", "tolerance", "action"},
    "teacher": {"endpoint", "concurrency", "rollout"},
}
_FREE_UNTIL_FINISHED = {"references": True, "file": True}  # A teacher's replies are not lost over these.
_CHECKPOINT_LAYOUT = {"ranks", "zero_stage", "offload", "precision", "lora"}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()
        self.marker = self.path / ".repairgym-run"
        self.recipe = self.path / "recipe.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.samples = self.path / "samples.jsonl"
        self.summary = self.path / "summary.json"
        self.training_tasks = self.path / "tasks.jsonl"

    def eval_folder(self, benchmark: str | None = None) -> Path:
        return self.path / "eval" / (benchmark or "")

    def stage_folder(self, stage: str) -> Path:
        return self.path / "stages" / stage

    def model_of(self, stage: str) -> Path:
        return self.stage_folder(stage) / "model"

    def locked(self) -> contextlib.AbstractContextManager[None]:
        return exclusive_folder(self.path, marker=self.marker.name, kind="a run folder")

    def adopt(self, recipe: Recipe, discarded: list[str]) -> None:
        """Stores the recipe, unless it contradicts work that is here and is not about to be `discarded`."""
        if self.recipe.exists():
            stored = load_recipe(self.recipe)
            kept = [name for name in (BASE, *stored.named_stages) if name not in discarded and self._has_work(name)]
            old, new = (self._commitments(each, kept) for each in (stored, recipe))
            if changed := next((key for key in old if old[key] != new.get(key)), None):
                stage = changed.split(".")[1] if changed.startswith("stages.") else None
                remedy = f"add `--stage {stage} --rerun`, or " if stage in recipe.named_stages else ""
                raise InputError(
                    f"{self.path} holds a run with {changed}={old[changed]}, not {new.get(changed)}; "
                    f"{remedy}choose another run_dir"
                )
            if not kept:
                for stale in (self.eval_folder(), self.stage_folder(BASE)):
                    shutil.rmtree(stale, ignore_errors=True)
                self.training_tasks.unlink(missing_ok=True)
        if discarded:
            shutil.rmtree(self.path / "model", ignore_errors=True)
        for name in discarded:
            shutil.rmtree(self.stage_folder(name), ignore_errors=True)
        write_whole(self.recipe, [yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False)])

    def result(self, stage: str) -> dict[str, Any] | None:
        """A stage is finished once it has one."""
        return read_json(self.stage_folder(stage) / "result.json")

    def finish(self, stage: str, result: dict[str, Any]) -> None:
        write_json(self.stage_folder(stage) / "result.json", result)

    def checkpoint(self, stage: str) -> tuple[Path, dict[str, Any]] | None:
        """The latest one that has its manifest."""
        manifests = sorted(self.stage_folder(stage).glob("checkpoints/step-*/manifest.json"))
        return (manifests[-1].parent, read_json(manifests[-1]) or {}) if manifests else None

    @contextlib.contextmanager
    def new_checkpoint(self, stage: str, step: int, manifest: dict[str, Any]) -> Iterator[Path]:
        """Older checkpoints go only when the new one is whole."""
        folder = self.stage_folder(stage) / "checkpoints" / f"step-{step:08}"
        yield folder
        write_json(folder / "manifest.json", manifest)
        for other in folder.parent.iterdir():
            if other != folder:
                shutil.rmtree(other)

    def publish_model(self, stage: str) -> None:
        """Makes `model/` the model of this stage."""
        partial, final = self.path / ".model.partial", self.path / "model"
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(self.model_of(stage), partial, copy_function=_link_or_copy)
        shutil.rmtree(final, ignore_errors=True)
        partial.rename(final)

    def _has_work(self, stage: str) -> bool:
        has_rows = any(path.stat().st_size for path in self.stage_folder(stage).glob("*.jsonl"))
        return has_rows or self.result(stage) is not None or self.checkpoint(stage) is not None

    def _commitments(self, recipe: Recipe, stages: list[str]) -> dict[str, Any]:
        """The settings, by dotted key, that the work of these stages rests on."""
        shared = {"seed", "model", "scratch", "tasks", "env", "base"} if stages else set()
        settings = recipe.model_dump(mode="json", include=shared)
        if stages:
            editor = recipe.editor and recipe.editor.model_dump(mode="json", exclude=_FREE_TO_CHANGE["teacher"])
            settings["editor"] = editor or {"model": None}
        for name, stage in recipe.named_stages.items():
            if name in stages:
                free = _FREE_TO_CHANGE if self.result(name) else _FREE_TO_CHANGE | _FREE_UNTIL_FINISHED
                own = stage.model_dump(mode="json", exclude=free)
                settings[f"stages.{name}"] = {
                    **own,
                    "name": name,
                    "start_from": recipe.inputs_of(name)[0],
                    "data": recipe.data_of(name),
                }
                if self.result(name) is None and self.checkpoint(name):
                    settings["learner"] = recipe.learner.model_dump(mode="json", include=_CHECKPOINT_LAYOUT)
        flat = {key: value for key, value in settings.items() if not isinstance(value, dict)}
        return flat | {f"{key}.{k}": v for key, part in settings.items() if key not in flat for k, v in part.items()}


def trained_env(model: str | None, usual_format: str = "whole", **settings: object) -> EnvConfig:
    """How to prompt a model: as its folder says that it was trained, if it says, but for the `settings` given."""
    trained = None if model is None else read_json(Path(model, PROMPTING_FILE))
    given = {name: value for name, value in settings.items() if value is not None}
    try:
        return EnvConfig.model_validate({"reply_format": usual_format, **(trained or {}), **given})
    except ValidationError as error:
        raise InputError(f"{model}/{PROMPTING_FILE}: {explain(error)}") from None


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
