"""A run's folder: what is stored where, and what counts as finished."""

import contextlib
import os
import shutil
from collections.abc import Container, Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from repairgym.cluster.session import job_id
from repairgym.common import InputError, copy_folder, is_remote, local_copy, write_whole
from repairgym.common.schema import explain
from repairgym.envs import EnvConfig
from repairgym.jobs.console import say
from repairgym.jobs.recipes.loading import load_recipe, shipped_recipes
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.recipes.stages import BASE
from repairgym.jobs.store.folders import exclusive_folder, read_json, write_json
from repairgym.jobs.store.mirror import Mirror

PROMPTING_FILE = "repairgym.json"
MARKER = ".repairgym-run"
FOLDER_LINE = "Run folder: "
"""`jobs fetch` finds a job's folder by this line of its log."""
_FREE_TO_CHANGE: dict[str, Any] = {
    **dict.fromkeys(["checkpoint_every", "max_dropped_share", "max_logprob_gap", "max_void_share"], True),
    "audit": {"share", "tolerance", "action"},
    "teacher": {"endpoint", "concurrency", "rollout"},
}
_ADOPTED_LATER = ("critic_warmup_steps", "gae_horizon", "calibration_share", "calibrate_in_sample", "max_staleness")
"""Settings that the shipped recipes have gained. A stage that began without them must still resume by that name."""
_FIRST_RULES = {"credit_for": "all", "strict": False}
"""Settings whose defaults have changed, each with the rule of a run that was stored before the setting existed."""
_FREE_UNTIL_FINISHED = {"references": True, "file": True}  # A teacher's replies are not lost over these.
_CHECKPOINT_LAYOUT = {"ranks", "zero_stage", "offload", "precision", "lora", "expert_parallel"}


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
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def adopt(self, recipe: Recipe, discarded: list[str]) -> None:
        """Stores the recipe, unless it contradicts work that is here and is not about to be `discarded`."""
        if self.recipe.exists():
            stored = load_recipe(self.recipe)
            stored = _inherit_rules(stored, stored, stored.named_stages)
            kept = [name for name in (BASE, *stored.named_stages) if name not in discarded and self._has_work(name)]
            old, new = (self._locked_settings(each, kept) for each in (stored, recipe))
            if changed := next((key for key in old if old[key] != new.get(key)), None):
                stage = changed.split(".")[1] if changed.startswith("stages.") else None
                remedy = f"add `--stage {stage} --rerun`, or " if stage in recipe.named_stages else ""
                raise InputError(
                    f"{self.path} holds a run with {changed}={old[changed]}, not {new.get(changed)}; "
                    f"{remedy}choose another run_dir"
                )
            if not kept:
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

    def with_stored_rules(self, recipe: Recipe, discarded: list[str]) -> Recipe:
        """A begun stage keeps its rules for grading, unless the recipe gives them, and takes no later setting."""
        if not self.recipe.exists():
            return recipe
        stored = load_recipe(self.recipe)
        begun = [name for name in stored.named_stages if name not in discarded and self._has_work(name)]
        for name, setting in product(begun, _ADOPTED_LATER):
            old, new = (_settings_of(each, name) for each in (stored, recipe))
            if new.get(setting) and not old.get(setting, True) and _is_shipped(name, setting, new[setting]):
                say(f"{name} began without {setting}, and keeps to that; `--stage {name} --rerun` would use it")
                recipe = recipe.with_settings({f"stages.{name}.{setting}": old[setting]}, validate=False)
        return _inherit_rules(recipe, stored, begun)

    def with_checkpoint_layout(self, recipe: Recipe, discarded: list[str]) -> Recipe:
        """Stops `gpus` from changing the learner's layout while a stage has a checkpoint that needs the old one."""
        if recipe.gpus is None or not self.recipe.exists():
            return recipe
        stored = load_recipe(self.recipe)
        if not any(self.checkpoint(n) and not self.result(n) for n in stored.named_stages if n not in discarded):
            return recipe
        was_on_cpu = stored.is_set("learner.gpus") and not stored.learner.gpus
        names = sorted(_CHECKPOINT_LAYOUT - {"lora"}) + ["gpus"] * was_on_cpu
        layout = {f"learner.{name}": getattr(stored.learner, name) for name in names}
        return recipe.with_settings({k: v for k, v in layout.items() if not recipe.is_set(k)}, validate=False)

    def result(self, stage: str) -> dict[str, Any] | None:
        """A stage's `result.json`, which exists once the stage has finished."""
        return read_json(self.stage_folder(stage) / "result.json")

    def finish(self, stage: str, result: dict[str, Any]) -> None:
        write_json(self.stage_folder(stage) / "result.json", result)
        self.push()

    def checkpoint(self, stage: str) -> tuple[Path, dict[str, Any]] | None:
        """The folder and manifest of the stage's latest complete checkpoint."""
        manifests = sorted(self.stage_folder(stage).glob("checkpoints/step-*/manifest.json"))
        return (manifests[-1].parent, read_json(manifests[-1]) or {}) if manifests else None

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

    def _locked_settings(self, recipe: Recipe, stages: list[str]) -> dict[str, Any]:
        """The settings, by dotted key, that cannot change because these stages' stored work depends on them."""
        if not stages:
            return {}
        locked = {"seed", "model", "scratch", "context_tokens", "tasks", "env", "base"}
        settings = recipe.model_dump(mode="json", include=locked)
        editor = recipe.editor and recipe.editor.model_dump(mode="json", exclude=_FREE_TO_CHANGE["teacher"])
        settings["editor"] = editor or {"model": None}
        for name, stage in recipe.named_stages.items():
            if name in stages:
                free = _FREE_TO_CHANGE if self.result(name) else _FREE_TO_CHANGE | _FREE_UNTIL_FINISHED
                inputs = {"start_from": recipe.inputs_of(name)[0], "data": recipe.data_of(name)}
                settings[f"stages.{name}"] = {**stage.model_dump(mode="json", exclude=free), "name": name, **inputs}
                if self.result(name) is None and self.checkpoint(name):
                    settings["learner"] = recipe.learner.model_dump(mode="json", include=_CHECKPOINT_LAYOUT)
        flat = {key: value for key, value in settings.items() if not isinstance(value, dict)}
        return flat | {f"{key}.{k}": v for key, part in settings.items() if key not in flat for k, v in part.items()}


def locate(run_dir: str | Path) -> str:
    """Resolves `run_dir`. A Ray job's working directory does not last, so there it is relative to cluster storage."""
    if not is_remote(run_dir) and not Path(run_dir).expanduser().is_absolute() and job_id():
        run_dir = f"{(os.environ.get('REPAIRGYM_STORAGE') or '~/repairgym').rstrip('/')}/{Path(run_dir)}"
    return str(run_dir).rstrip("/") if is_remote(run_dir) else str(Path(run_dir).expanduser().resolve())


def trained_env(model: str | None, usual_format: str = "whole", **settings: object) -> EnvConfig:
    """The prompt settings that a model was trained with, if its folder has them, overridden by `settings`."""
    if model is not None and ("@http://" in model or "@https://" in model):  # A model at an endpoint has no folder.
        model = None
    trained = None if model is None else read_json(Path(local_copy(model, weights=False), PROMPTING_FILE))
    given = {name: value for name, value in settings.items() if value is not None}
    if "entry_point" in (trained or {}):
        raise InputError(f"{model}/{PROMPTING_FILE}: a model may not name code to run; remove its entry_point")
    if any(":" in str(((trained or {}).get("agent") or {}).get(key)) for key in ("tools", "external")):
        raise InputError(f"{model}/{PROMPTING_FILE}: a model may not name code to run; remove its own tools or agent")
    if isinstance(agent := given.get("agent"), dict):
        given["agent"] = {**((trained or {}).get("agent") or {}), **agent}
    try:
        return EnvConfig.model_validate({"reply_format": usual_format, **(trained or {}), **given})
    except ValidationError as error:
        raise InputError(f"{model}/{PROMPTING_FILE}: " * bool(trained) + explain(error)) from None


def _is_shipped(stage: str, setting: str, value: Any) -> bool:
    """Whether a shipped recipe has such a stage, with this value. Any other value is the user's own change."""
    return any(_settings_of(load_recipe(name), stage).get(setting) == value for name in shipped_recipes())


def _settings_of(recipe: Recipe, stage: str) -> dict[str, Any]:
    return recipe.named_stages[stage].model_dump() if stage in recipe.named_stages else {}


def _inherit_rules(recipe: Recipe, stored: Recipe, stages: Container[str]) -> Recipe:
    """Gives these stages their stored rules for grading, wherever the recipe does not set one."""
    begun = {name: stage for name, stage in stored.named_stages.items() if name in stages}
    return recipe.model_copy(update={"stages": tuple(_inherit(each, begun.get(each.label)) for each in recipe.stages)})


def _inherit(part: Any, stored: Any) -> Any:
    """Fills in a stage or a reward."""
    kept: dict[str, Any] = {}
    if hasattr(part, "rewards") and hasattr(stored, "rewards"):
        by_label = {each.label: each for each in stored.rewards}
        kept["rewards"] = tuple(_inherit(reward, by_label.get(reward.label)) for reward in part.rewards)
    for name, first in _FIRST_RULES.items():
        if not (hasattr(part, name) and hasattr(stored, name)):
            continue
        if name not in stored.model_fields_set:  # It began before the setting existed, which a shipped recipe may give.
            kept[name] = first
            if name in part.model_fields_set and getattr(part, name) != first:
                say(f"{part.label} began with {name}={first}, and keeps to that unless its stage is run again")
        elif name not in part.model_fields_set:
            kept[name] = getattr(stored, name)
    return part.model_copy(update=kept)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)
