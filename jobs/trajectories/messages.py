"""The shapes in which a conversation's messages are saved: those of three APIs, and mini-swe-agent's additions."""

import json
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator


def decoded(value: Any) -> Any:
    """APIs and tables hold nested values as JSON in a string."""
    return json.loads(value) if isinstance(value, str) else value


def _if_text(reasoning: Any) -> str:
    """Some endpoints give their thinking as `reasoning`, where a response of Responses has its settings."""
    return reasoning if isinstance(reasoning, str) else ""


class _Saved(BaseModel):
    """Clients save a field that was not given as null, which here means its default."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class Parameters(_Saved, extra="allow"):
    """The JSON schema of a tool's arguments."""

    properties: dict[str, Any] = {}


class Declared(_Saved):
    """A tool that the model was offered."""

    name: str = ""
    parameters: Parameters = Parameters()


class Function(_Saved):
    """The tool that a call names, and its arguments."""

    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(lambda value: decoded(value or {}))] = {}


class NativeCall(_Saved):
    """An entry of `tool_calls`."""

    id: str = ""
    function: Function


class Action(_Saved):
    """A command that mini-swe-agent found in a reply."""

    command: str
    tool_call_id: str = ""


class Extra(_Saved):
    """What mini-swe-agent adds to a message."""

    actions: list[Action] | None = None
    interrupt_type: str = ""
    exception_info: str = ""
    exit_status: str = ""


class Item(_Saved):
    """A part of a message's content, or an item of a response's output."""

    type: str = "text"
    text: str = ""
    thinking: str = ""
    content: "str | list[Item]" = ""
    summary: "list[Item]" = []
    id: str = Field(default="", validation_alias=AliasChoices("call_id", "tool_use_id", "id"))
    name: str = ""
    arguments: Annotated[dict[str, Any], BeforeValidator(decoded)] = Field(
        default={}, validation_alias=AliasChoices("arguments", "input")
    )


def joined(content: str | list[Item]) -> str:
    """The text that is neither thinking nor a call. An image or a file leaves its kind in brackets."""
    if isinstance(content, str):
        return content
    texts = []
    for item in content:
        if any(kind in item.type for kind in ("image", "audio", "file", "document")):
            texts.append(f"[{item.type}]")
        elif item.type not in ("reasoning", "tool_result"):
            texts.append(item.text or joined(item.content))
    return "\n".join(filter(None, texts))


class Message(_Saved):
    """A message of Chat Completions or Messages, or a whole response or a tool's output of Responses."""

    role: str = ""
    type: str = ""
    content: str | list[Item] = Field(default="", validation_alias=AliasChoices("content", "output"))
    reasoning_content: Annotated[str, BeforeValidator(_if_text)] = Field(
        default="", validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[NativeCall] = []
    tool_call_id: str = Field(default="", validation_alias=AliasChoices("tool_call_id", "call_id"))
    extra: Extra = Extra()

    @model_validator(mode="after")
    def _has_a_role(self) -> Self:
        if not self.role and self.type == "function_call_output":
            self.role = "tool"
        elif not self.role and (self.items or self.extra.actions is not None) and not self.type:
            self.role = "assistant"
        if self.role not in ("system", "developer", "user", "assistant", "tool", "exit"):
            raise ValueError(f"a message cannot have the role {self.role!r}" if self.role else "a message needs a role")
        return self

    @property
    def items(self) -> list[Item]:
        return [] if isinstance(self.content, str) else self.content

    @property
    def reasoning(self) -> str:
        thoughts = [item for item in self.items if item.type in ("reasoning", "thinking")]
        texts = (item.thinking or joined(item.content) or joined(item.summary) for item in thoughts)
        return self.reasoning_content or "\n".join(filter(None, texts))

    @property
    def calls(self) -> list[NativeCall]:
        items = (item for item in self.items if item.type in ("function_call", "tool_use"))
        own = [NativeCall(id=item.id, function=Function(name=item.name, arguments=item.arguments)) for item in items]
        return self.tool_calls or own
