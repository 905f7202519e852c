"""Tool calls in a model's own format: its chat template writes them, and transformers' parser reads them.

Environments see them as `hermes` text, as they do an endpoint's. The tokens stay as they were sampled.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

from repairgym.common import InputError
from repairgym.envs.agents.tool_calls import ToolCall, split_native, write_call
from repairgym.envs.prompts.template import QUESTION, THINKING_TAG, USE_TEXT, ChatTemplate, message_with_calls
from repairgym.tasks import answer_of

HARMONY_TAGS = ("<|channel|>", "<|start|>", "<|end|>")
_HARMONY = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>", "repeats": True, "join": "\n"},
        "content": {
            "open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"],
            "close": ["<|end|>", "<|return|>"],
            "repeats": True,
            "join": "\n",
        },
        "tool_calls": {
            # The template names the tool before the channel, and the model often names it after.
            "open_pattern": r"to=(?:functions\.)?(?P<name>[\w.:-]+)(?:[^<]|<\|(?:channel|constrain)\|>)*+<\|message\|>",
            "close": ["<|call|>", "<|end|>", "<|return|>"],
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
"""gpt-oss's format. TRL's description of it misses a call that names its tool after the channel."""
_PROBE = ToolCall("edit", {"path": "12", "new": "    if a < b:\n        return 'a', \"b\\n\"\n"})
"""Parsers go wrong on text that looks like a number, on quotes, and on the whitespace around code."""


@dataclass(frozen=True)
class OwnCalls:
    """Translates between a model's format and `hermes`. `response_template` describes that format to transformers."""

    template: ChatTemplate
    response_template: dict[str, Any]

    def read(self, token_ids: Sequence[int]) -> str | None:
        """A finished reply as `hermes` text, or None if it calls no tool."""
        tokenizer = self.template.tokenizer
        text = tokenizer.decode(list(token_ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        try:
            message = tokenizer.parse_response(text, self.response_template, prefix=self.template.prompt)
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [write_call(ToolCall(each["name"], each["arguments"]), "hermes") for each in functions]
        except (ValueError, LookupError, TypeError, RecursionError):
            return f"<tool_call>\nUnreadable: {text}\n</tool_call>"  # The environment answers this with an error.
        if not calls:
            return None
        thinking = message.get("thinking") or message.get("reasoning_content")
        parts = [f"<think>{thinking}</think>" if thinking else "", message.get("content"), *calls]
        return "\n".join(filter(None, parts))

    def write(self, reply: str) -> tuple[int, ...]:
        """A demonstration with calls, as the model would write it after its prompt."""
        said, calls = split_native(reply)
        prose = answer_of(said).strip()
        thinking = THINKING_TAG.sub("", said.removesuffix(prose)).strip()
        message = message_with_calls(calls, prose)
        if thinking and prose and self.response_template == _HARMONY:  # It has room for only one of them.
            message["content"] = f"{thinking}\n{prose}"
        elif thinking:
            message |= {"thinking": thinking, "reasoning_content": thinking}
        written = self.template.continuation(self.template.render([QUESTION, message], add_generation_prompt=False))
        ids, end = self.template.encode(written), self.template.end_of_calls
        assert end is not None
        ids = (*(ids[: ids.index(end)] if end in ids else ids), end)
        if len(split_native(self.read(ids) or "")[1]) < len(calls):
            raise self.template.refusal(f"cannot write a demonstration's {len(calls)} calls in one reply; {USE_TEXT}")
        return ids


def own_calls_of(template: ChatTemplate, folder: str) -> OwnCalls | None:
    """None for Qwen's formats, which environments read themselves. Raises if nothing reads the calls unchanged."""
    if not template.writes_calls:
        return None
    whole = template.render([QUESTION, message_with_calls([_PROBE])], add_generation_prompt=False)
    if split_native(template.continuation(whole))[1] == [_PROBE]:
        return None
    response_template = _response_template(template, folder)
    if response_template is None or template.end_of_calls is None:
        cause = "has its own format of tool calls, and the tokenizer has no `response_template` that reads it"
        raise template.refusal(f"{cause}; {USE_TEXT}")
    own = OwnCalls(template, response_template)
    with contextlib.suppress(InputError):
        if split_native(own.read(own.write(write_call(_PROBE, "hermes"))) or "")[1] == [_PROBE]:
            return own
    raise template.refusal(f"writes tool calls that its `response_template` does not read back unchanged; {USE_TEXT}")


def _response_template(template: ChatTemplate, folder: str) -> dict[str, Any] | None:
    """Apart from gpt-oss's, it is the tokenizer's own, or else the one that transformers has for the architecture."""
    if HARMONY_TAGS[0] in template.before_reply:
        return _HARMONY
    if template.tokenizer.response_template:
        return dict(template.tokenizer.response_template)
    from transformers import AutoConfig
    from transformers.cli.serving.utils import get_response_template

    try:
        config = AutoConfig.from_pretrained(folder)
    except (OSError, ValueError):
        return None
    found = get_response_template(template.tokenizer, cast(Any, SimpleNamespace(config=config)))
    return dict(found) if found else None
