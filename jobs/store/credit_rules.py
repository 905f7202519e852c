"""Keeps a stored run on the rule for partial credit that it began with."""

from collections.abc import Callable, Collection
from typing import Any

from repairgym.jobs.recipes.schema import Recipe

_FIELD = "credit_for"


def as_first_stored(stored: Recipe) -> Recipe:
    """Fills in `all` where the rule is missing. Only recipes stored when all tests were credited lack it."""
    return _with_rules(stored, lambda *_: "all")


def inherit_rules(recipe: Recipe, stored: Recipe, stages: Collection[str]) -> Recipe:
    """Gives these stages their stored rule, wherever the recipe does not set one."""
    rules = {
        (name, label): getattr(own, _FIELD) for name in stages for label, own in _parts_with_rules(stored, name).items()
    }
    return _with_rules(recipe, lambda name, label: rules.get((name, label)))


def _parts_with_rules(recipe: Recipe, name: str) -> dict[str, Any]:
    """The stage's rewards that have a rule, by label, or the stage itself."""
    stage = recipe.named_stages.get(name)
    parts = {"": stage, **{reward.label: reward for reward in getattr(stage, "rewards", ())}}
    return {label: part for label, part in parts.items() if hasattr(part, _FIELD)}


def _with_rules(recipe: Recipe, choose: Callable[[str, str], str | None]) -> Recipe:
    def filled(part: Any, name: str, label: str) -> Any:
        is_open = hasattr(part, _FIELD) and _FIELD not in part.model_fields_set
        return part.model_copy(update={_FIELD: rule}) if is_open and (rule := choose(name, label)) else part

    stages = []
    for name, stage in recipe.named_stages.items():
        rewards = tuple(filled(reward, name, reward.label) for reward in getattr(stage, "rewards", ()))
        has_changed = rewards != tuple(getattr(stage, "rewards", ()))
        stages.append(stage.model_copy(update={"rewards": rewards}) if has_changed else filled(stage, name, ""))
    return recipe.model_copy(update={"stages": tuple(stages)}) if tuple(stages) != tuple(recipe.stages) else recipe
