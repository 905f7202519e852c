"""The settings of an environment: how a model is prompted, and how long an episode may be."""

import re
from functools import lru_cache
from typing import Literal, Self

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import SandboxedEnvironment
from pydantic import Field, JsonValue, field_validator, model_validator

from repairgym.common.schema import Record, suggest
from repairgym.envs.policy import RAW, Messages
from repairgym.sandbox import SessionLimits
from repairgym.tasks import ReplyFormat, Task

ToolFormat = Literal["text", "hermes", "qwen3_xml"]
BUILT_IN_TOOLS = ("shell", "view", "search", "edit", "test", "submit")
_REFERENCE = r"[\w.]+:\w+"
_VARIABLES = ("description", "code", "language", "feedback")


class AgentConfig(SessionLimits):
    """Makes the policy an agent, which works on a copy of the task's code with tools, over several turns."""

    tools: tuple[str, ...] = Field(default=BUILT_IN_TOOLS, min_length=1)
    """Any of shell, view, search, edit, test and submit, and functions of your own as `module:function`."""
    external: str | None = Field(default=None, pattern=f"^{_REFERENCE}$")
    """An agent with its own prompts, tools and loop, as `module:function`. It reaches the policy through a proxy."""
    tool_format: ToolFormat = "text"
    """`text` suits any model. The others use the chat template's own tools, or an endpoint's tool calls."""
    unfinished: Literal["score", "mask"] = "score"
    """What training does with an episode that a limit ended: it scores the diff so far, or leaves the episode out."""

    @property
    def hears_feedback(self) -> bool:
        """Feedback follows a failed call of our tool `test`."""
        return self.external is None and "test" in self.tools

    @field_validator("tools")
    @classmethod
    def _are_known(cls, tools: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [name for name in tools if name not in BUILT_IN_TOOLS and not re.fullmatch(_REFERENCE, name)]:
            raise ValueError(f"{unknown[0]!r} is no module:function; {suggest(unknown[0], list(BUILT_IN_TOOLS))}")
        return tools


class EnvConfig(Record):
    """How a model is prompted, and the limits of its episodes."""

    entry_point: str | None = Field(default=None, pattern=f"^{_REFERENCE}$")
    """A custom environment, as `module:Class`. The class derives from `repairgym.RepairEnv`."""
    agent: AgentConfig | None = None
    """With this, even as `{}`, the policy is an agent, and `reply_format`, `reasoning` and `retrieval` are unused."""
    reply_format: ReplyFormat = "edits"
    """How the model is asked to write its patch."""
    reasoning: bool = False
    """Asks for an account of the bug before the repair."""
    system_prompt: str | None = None
    """The system message. None leaves it to the model's chat template."""
    template: str | None = None
    """A Jinja template that replaces our prompt, with `description`, `code`, `language` and `feedback`."""
    chat: bool = True
    """False gives the model the prompt as it stands, without its chat template."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments of the model's chat template, such as `enable_thinking: false` or `reasoning_effort: low`."""
    endpoint_parameters: dict[str, JsonValue] = Field(default_factory=dict)
    """Extra fields for each request to an endpoint, such as `reasoning_effort: high`. A null removes one of ours."""
    reply_prefix: str = ""
    """The start of the reply, such as an opening fence, where the template has already written it."""
    max_prompt_tokens: int = Field(default=2048, ge=1)
    """Longer prompts are never cut: they are left out of training, fail in evaluation, and are reported."""
    retrieval: Literal["bm25", "tests", "oracle"] = "bm25"
    """How code is chosen after named functions and `suspects`. `tests` finds suspects; `oracle` uses the fix."""
    max_reply_tokens: int = Field(default=256, ge=1)
    """A reply is cut off here."""
    max_turns: int = Field(default=8, ge=1)
    """An episode of an agent or a custom environment ends after this many replies."""

    @property
    def prompting(self) -> dict[str, object]:
        """The settings that are saved with a trained model. They name no code, since models are downloaded."""
        limits = {"max_prompt_tokens", "max_reply_tokens", "max_turns"}
        saved = self.model_dump(exclude={*limits, "entry_point", "agent", "retrieval", "endpoint_parameters"})
        if self.agent is None:
            return saved
        tools = [name for name in self.agent.tools if name in BUILT_IN_TOOLS]
        agent = self.agent.model_dump(include={"tool_format", "max_output_chars"}) | ({"tools": tools} if tools else {})
        return saved | {"agent": agent} | self.model_dump(include=limits)

    def allows(self, num_prompt_tokens: int) -> bool:
        """The one check that a prompt fits. In later turns, the prompt is the whole conversation so far."""
        return num_prompt_tokens <= self.max_prompt_tokens

    def messages(self, task: Task, usual: str) -> Messages:
        """The messages of a task's prompt, whose text is `usual` unless there is a template."""
        text = usual
        if self.template is not None:
            values = (task.description.strip(), "\n".join(task.shown.values()).rstrip(), task.language, task.hint or "")
            text = _compile(self.template).render(dict(zip(_VARIABLES, values, strict=True)))
        system = [] if self.system_prompt is None else [{"role": "system", "content": self.system_prompt}]
        if not self.chat:
            return [{"role": RAW, "content": "\n\n".join([*(message["content"] for message in system), text])}]
        return [*system, {"role": "user", "content": text}]

    @model_validator(mode="after")
    def _suits_an_agent(self) -> Self:
        if self.agent is not None and (self.entry_point or self.reply_prefix):
            raise ValueError("agent: it cannot go with `entry_point` or `reply_prefix`; add a tool of your own instead")
        if self.agent is not None and self.agent.external and (self.template or self.system_prompt or not self.chat):
            raise ValueError("agent.external: it has its own prompts; remove `template`, `system_prompt` and `chat`")
        if self.agent is not None and self.agent.tool_format != "text" and not self.chat:
            raise ValueError("agent.tool_format: without `chat`, it must be `text`")
        return self

    @field_validator("template")
    @classmethod
    def _renders(cls, template: str | None) -> str | None:
        try:
            for value in ("", "text"):
                _compile(template or "").render(dict.fromkeys(_VARIABLES, value))
        except TemplateError as error:
            raise ValueError(f"{error}; a template is Jinja, with {', '.join(_VARIABLES)}") from None
        return template


@lru_cache(maxsize=8)
def _compile(template: str) -> Template:
    return SandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True).from_string(template)
