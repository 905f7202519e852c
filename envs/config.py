"""The settings of an environment: how a model is prompted, and how long an episode may be."""

from functools import lru_cache
from typing import Literal

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import SandboxedEnvironment
from pydantic import Field, JsonValue, field_validator

from repairgym.common.schema import Record
from repairgym.envs.policy import RAW, Messages
from repairgym.tasks import ReplyFormat, Task

_VARIABLES = ("description", "code", "language", "feedback")


class EnvConfig(Record):
    """How a model is prompted, and the limits of its episodes."""

    entry_point: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    """A custom environment, as `module:Class`. The class derives from `repairgym.RepairEnv`."""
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
    retrieval: Literal["bm25", "oracle"] = "bm25"
    """How a repository task's code is chosen. `oracle` shows the files that the reference changes."""
    max_reply_tokens: int = Field(default=256, ge=1)
    """A reply is cut off here."""
    max_turns: int = Field(default=8, ge=1)
    """An episode of a custom environment ends after this many replies."""

    @property
    def prompting(self) -> dict[str, object]:
        """The settings that are saved with a trained model. They name no code, since models are downloaded."""
        limits = {"max_prompt_tokens", "max_reply_tokens", "max_turns"}
        return self.model_dump(exclude={*limits, "entry_point", "retrieval", "endpoint_parameters"})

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
