"""The base of the stages that run the training loop.

Such a stage holds its `objective`, which is all that the learner is told. A recipe does not nest it: it writes the
objective's settings beside the stage's own, as in `{kind: ppo, batch_tasks: 8, lr: 1.0e-5}`. So they are gathered when
a stage is read or copied, and spread out again when it is written.
"""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, GetJsonSchemaHandler, SerializationInfo, model_serializer, model_validator

from repairgym.actors import ObjectiveConfig
from repairgym.common.schema import suggest
from repairgym.jobs.recipes.stages.base import ModelStage


class TrainedStage(ModelStage):
    """A stage that runs the training loop."""

    objective: ObjectiveConfig
    batch_tasks: int = Field(default=8, ge=1)
    """How many tasks, or examples, each training step takes."""
    checkpoint_every: int = Field(default=50, ge=1)
    """The number of steps between checkpoints. One is also saved at the end."""

    def count_steps(self, num_items: int) -> int:
        """How many steps it takes on a data set of this size."""
        raise NotImplementedError

    def objective_for(self, num_items: int) -> ObjectiveConfig:
        return self.objective.model_copy(update={"steps": self.count_steps(num_items)})

    def setting(self, key: str) -> Any:
        """The value of one of the keys that a recipe gives the stage."""
        return getattr(self.objective if key in self._objective_keys() else self, key)

    @classmethod
    def recipe_keys(cls) -> list[str]:
        return [*(key for key in cls.model_fields if key != "objective"), *cls._objective_keys()]

    @classmethod
    def _objective_keys(cls) -> list[str]:
        """The objective's settings, but for those that the stage has itself, such as `steps`."""
        return [key for key in type(cls.model_fields["objective"].default).model_fields if key not in cls.model_fields]

    @classmethod
    def _divide(cls, settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the stage's own settings, and the objective's."""
        own = dict(settings)
        objective = {key: own.pop(key) for key in cls._objective_keys() if key in own}
        return own, objective

    @model_validator(mode="before")
    @classmethod
    def _gather_objective(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        known = cls.recipe_keys()
        for key in data:
            if key not in known:
                raise ValueError(f"unknown key {key!r}; {suggest(str(key), known)}")
        own, objective = cls._divide(data)
        return own | {"objective": cls.model_fields["objective"].default.model_validate(objective)}

    @model_serializer(mode="wrap")
    def _spread_objective(self, dump: Any, info: SerializationInfo) -> Any:
        own = dump(self)
        own.pop("objective", None)
        wanted: dict[str, Any] = {"include": info.include, "exclude": info.exclude, "exclude_unset": info.exclude_unset}
        objective = self.objective.model_dump(mode=info.mode, exclude_defaults=info.exclude_defaults, **wanted)
        return own | self._divide(objective)[1]

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        keys = handler.resolve_ref_schema(schema)["properties"]
        keys |= cls._divide(handler.resolve_ref_schema(keys.pop("objective"))["properties"])[1]
        return schema

    @property
    def model_fields_set(self) -> set[str]:
        return super().model_fields_set - {"objective"} | self.objective.model_fields_set

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        own, objective = self._divide(update or {})
        return super().model_copy(update={"objective": self.objective.model_copy(update=objective)} | own, deep=deep)
