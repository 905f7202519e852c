"""Which settings a resumed run must keep, because its stored work rests on them."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from repairgym.common import InputError
from repairgym.common.schema import Record, validating
from repairgym.jobs.console import say
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.recipes.schema import Recipe

CHECKPOINT_LAYOUT = ("ranks", "zero_stage", "offload", "precision", "expert_parallel")
_OF_THE_RUN = ("seed", "model", "scratch", "context_tokens", "tasks", "env", "base", "editor", "adviser")
_OF_A_CHECKPOINT = tuple(f"learner.{name}" for name in (*CHECKPOINT_LAYOUT, "lora"))
_FREE_IN_THE_RUN = tuple(
    f"{role}.{name}" for role in ("editor", "adviser") for name in ("endpoint", "concurrency", "rollout")
)
_FREE_IN_A_STAGE = (
    *("checkpoint_every", "max_dropped_share", "max_logprob_gap", "max_void_share"),
    *("audit.share", "audit.tolerance", "audit.action"),
    *("teacher.endpoint", "teacher.concurrency", "teacher.rollout"),
    *("name", "start_from", "data"),  # What counts is which stages these lead to.
)
_FREE_UNTIL_FINISHED = ("references", "file")  # A teacher's replies are not lost over these.
_WHICH_RUN = ("model", "scratch", "tasks.train", "editor", "editor.model", "adviser", "adviser.model")
"""A recipe that differs in one of these is for another run, so they are never taken from a stored one."""


@dataclass(frozen=True)
class _Change:
    """A setting, by its dotted key, with its stored value and the one that a recipe has."""

    key: str
    stored: object
    new: object
    is_set: bool
    """Whether the recipe gives it, rather than leaving it at its default."""
    may_be_kept: bool = True

    @property
    def stage(self) -> str | None:
        return self.key.split(".")[1] if self.key.startswith("stages.") else None


@dataclass(frozen=True)
class StoredWork:
    """The work in a run's folder that is to be kept, and the recipe that it was done by."""

    location: str
    recipe: Recipe
    begun: Collection[str]
    finished: Collection[str]
    needs_checkpoint: bool
    """Whether an unfinished stage will go on from a checkpoint."""

    def fill_defaults(self, recipe: Recipe) -> Recipe:
        """Keeps the stored value of each setting that the user has not given. Raises if one that was given differs.

        A shipped recipe's values count as defaults, so that the same command resumes after a release has changed them.
        """
        changes = list(self._changes(recipe))
        shipped = load_recipe(recipe.shipped) if changes and recipe.shipped else None
        for change in changes:
            if not _is_default(change, shipped):
                stored, new, remedy = _shown(change.stored), _shown(change.new), "choose another run_dir"
                if change.stage in recipe.named_stages:
                    remedy = f"add `--stage {change.stage} --rerun`, or {remedy}"
                raise InputError(f"{self.location} holds a run with {change.key}={stored}, not {new}; {remedy}")
        for change in changes:
            stored, new = _shown(change.stored), _shown(change.new)
            remedy = f"`--stage {change.stage} --rerun`" if change.stage else "another run_dir"
            say(f"The run began with {change.key}={stored}, and keeps to that; {remedy} would use {new}")
        with validating(f"with the settings that {self.location} began with"):
            return recipe.with_settings({change.key: change.stored for change in changes}, validate=bool(changes))

    def _changes(self, recipe: Recipe) -> Iterator[_Change]:
        if not self.begun:
            return
        bound = _OF_THE_RUN + _OF_A_CHECKPOINT if self.needs_checkpoint else _OF_THE_RUN
        for change in _differences(self.recipe, recipe):
            if _is_under(change.key, bound) and not _is_under(change.key, _FREE_IN_THE_RUN):
                yield change
        for name in self.recipe.named_stages:
            if name in self.begun:
                yield from self._changes_of_stage(name, recipe)

    def _changes_of_stage(self, name: str, recipe: Recipe) -> Iterator[_Change]:
        key, stored, new = f"stages.{name}", self.recipe.named_stages[name], recipe.named_stages.get(name)
        if new is None or new.kind != stored.kind:
            yield _Change(f"{key}.kind", stored.kind, new and new.kind, is_set=True, may_be_kept=False)
            return
        for setting, stage_of in (("start_from", Recipe.parent_of), ("data", Recipe.data_of)):
            was, now = stage_of(self.recipe, name), stage_of(recipe, name)
            if was != now:
                yield _Change(f"{key}.{setting}", was, now, is_set=True, may_be_kept=False)
        free = _FREE_IN_A_STAGE if name in self.finished else _FREE_IN_A_STAGE + _FREE_UNTIL_FINISHED
        for change in _differences(stored, new, key):
            if not _is_under(change.key.removeprefix(f"{key}."), free):
                yield change


def _differences(stored: Any, new: Any, key: str = "", *, is_set: bool = True) -> Iterator[_Change]:
    """Compares two parts of recipes, down to single settings wherever both have the same shape."""
    if isinstance(stored, Record) and type(new) is type(stored):
        for name, value in stored:
            inner = key if name == "objective" else f"{key}.{name}".lstrip(".")  # An objective's keys are its stage's.
            yield from _differences(value, getattr(new, name), inner, is_set=name in new.model_fields_set)
    elif key.endswith(".rewards") and _kinds(stored) == _kinds(new):
        for before, after in zip(stored, new, strict=True):
            yield from _differences(before, after, f"{key}.{before.label}")
    elif stored != new:
        yield _Change(key, stored, new, is_set, may_be_kept=key not in _WHICH_RUN)


def _kinds(rewards: Any) -> list[tuple[str, str]]:
    return [(reward.label, reward.kind) for reward in rewards]


def _is_default(change: _Change, shipped: Recipe | None) -> bool:
    if change.may_be_kept and change.is_set and shipped is not None:
        with suppress(AttributeError, KeyError):  # The shipped recipe may lack that part.
            return bool(shipped.section(change.key) == change.new)
    return change.may_be_kept and not change.is_set


def _is_under(key: str, sections: Collection[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def _shown(value: object) -> object:
    return to_jsonable_python(value, exclude_none=True)
