"""Keeps a stored run on the rule for partial credit that it began with."""

from collections.abc import Collection
from typing import Any

from repairgym.jobs.recipes.schema import Recipe


def inherit_rules(recipe: Recipe, stored: Recipe, stages: Collection[str]) -> Recipe:
    """Gives these stages their stored `credit_for`, wherever the recipe does not set one."""
    begun = {name: stage for name, stage in stored.named_stages.items() if name in stages}
    return recipe.model_copy(update={"stages": tuple(_inherit(each, begun.get(each.label)) for each in recipe.stages)})


def _inherit(part: Any, stored: Any) -> Any:
    """Fills in a stage or a reward. A stored one lacks the rule only if it is from when all tests were credited."""
    if hasattr(part, "rewards") and hasattr(stored, "rewards"):
        by_label = {each.label: each for each in stored.rewards}
        return part.model_copy(update={"rewards": tuple(_inherit(r, by_label.get(r.label)) for r in part.rewards)})
    if not (hasattr(part, "credit_for") and hasattr(stored, "credit_for")) or "credit_for" in part.model_fields_set:
        return part
    rule = stored.credit_for if "credit_for" in stored.model_fields_set else "all"
    return part.model_copy(update={"credit_for": rule})
