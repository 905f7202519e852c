"""ATIF, the Agent Trajectory Interchange Format of Harbor. Fields that we do not use are passed on as they are."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from repairgym.tasks.task import Identifier

VERSION = "ATIF-v1.8"


class _Object(BaseModel, extra="allow"):
    """An object of ATIF, which keeps the fields that it does not name."""


class Part(_Object):
    """Text, an image or a sound."""

    type: str
    text: str | None = None


Content = str | list[Part]


def text_of(content: Content | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or () if part.text)


class CallNotes(_Object):
    """What we keep in a call's `extra`."""

    executed: bool | None = None
    """False for a call that the user refused."""


class Call(_Object):
    """A call of a tool."""

    tool_call_id: str
    function_name: str
    arguments: dict[str, Any]
    extra: CallNotes | None = None


class Reference(_Object):
    """Where a sub-agent's trajectory is."""

    trajectory_path: str | None = None


class Result(_Object):
    """What the agent was shown after a step. It names no call if it answers several, or none."""

    source_call_id: str | None = None
    content: Content | None = None
    subagent_trajectory_ref: list[Reference] | None = None


class Observation(_Object):
    """The results of a step."""

    results: list[Result]


class StepNotes(_Object):
    """What we use of a step's `extra`."""

    text_with_calls: str | None = None
    """The whole reply, where the model wrote its calls as plain text, or wrote one that cannot be read."""
    context_management: dict[str, Any] | None = None


class Step(_Object):
    """A message of the system or the user, or a reply of the agent with its results."""

    step_id: int
    source: Literal["system", "user", "agent"]
    message: Content
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    observation: Observation | None = None
    is_copied_context: bool | None = None
    llm_call_count: int | None = None
    extra: StepNotes | None = None

    @property
    def results(self) -> list[Result]:
        return self.observation.results if self.observation else []

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.source != "agent" and (self.tool_calls or self.reasoning_content):
            raise ValueError(f"only the agent's steps have tool calls and reasoning, but its source is {self.source}")
        known = {None, *(call.tool_call_id for call in self.tool_calls or ())}
        for result in self.results:
            if result.source_call_id not in known:
                raise ValueError(f"a result answers {result.source_call_id!r}, which is no call of this step")
        return self


class Agent(_Object):
    """The program that ran the episode."""

    name: str
    version: str
    model_name: str | None = None
    tool_definitions: list[dict[str, Any]] | None = None


class Outcome(_Object):
    """The task and the verdict, for which ATIF has no fields."""

    task_id: Identifier | None = None
    sample: int | None = None
    status: str | None = None
    ending: str | None = None
    """`done` if the agent finished by itself, or else what stopped it."""


class TrajectoryNotes(_Object):
    """A trajectory's `extra`. Other programs use it too, so ours has a key of its own."""

    repairgym: Outcome | None = None


class Trajectory(_Object):
    """One episode of an agent."""

    schema_version: str = Field(default=VERSION, pattern=r"^ATIF-v1\.\d+$")
    session_id: str | None = None
    agent: Agent
    steps: list[Step] = Field(min_length=1)
    continued_trajectory_ref: str | None = None
    extra: TrajectoryNotes | None = None

    @property
    def outcome(self) -> Outcome:
        return (self.extra.repairgym if self.extra else None) or Outcome()

    @property
    def replies(self) -> list[Step]:
        """The agent's own steps. Those that were copied from an earlier trajectory are not to be trained on."""
        return [step for step in self.steps if step.source == "agent" and not step.is_copied_context]

    def with_outcome(self, **known: object) -> Self:
        given = {name: value for name, value in known.items() if value is not None}
        notes = (self.extra or TrajectoryNotes()).model_copy(
            update={"repairgym": self.outcome.model_copy(update=given)}
        )
        return self.model_copy(update={"extra": notes})

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)

    @model_validator(mode="after")
    def _has_every_step(self) -> Self:
        for number, step in enumerate(self.steps, 1):
            if step.step_id != number:
                raise ValueError(f"steps count from 1 without gaps, but step {number} has the step_id {step.step_id}")
        return self
