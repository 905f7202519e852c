"""Reads the tool calls in a reply, and writes them, in plain text and in the native formats of the Qwen models.

| `text` | `<view>a.py</view>`, or `<view><path>a.py</path><start>9</start></view>` |
| `hermes` | `<tool_call>{"name": "view", "arguments": {"path": "a.py"}}</tool_call>` |
| `qwen3_xml` | `<tool_call><function=view><parameter=path>a.py</parameter></function></tool_call>` |
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from repairgym.envs.config import ToolFormat
from repairgym.envs.policy import Messages
from repairgym.tasks.replies.thinking import TAGS, answer_of

MAX_CALLS = 16
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool. If it cannot be read, `problem` tells the policy why."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None


def answer_with_calls(reply: str, tool_format: ToolFormat, names: Iterable[str]) -> str:
    """A reply without its thinking. A tag that would end thinking is only text if it is inside a call."""
    answer, tags = answer_of(reply), "|".join(map(re.escape, names)) if tool_format == "text" else "tool_call"
    before, after = (re.findall(f"<(/?(?:{tags}))>", part) for part in (reply.removesuffix(answer), answer))
    is_in_call = before and after and after[0] == f"/{before[-1]}"
    return reply if is_in_call and not reply.lstrip().startswith(tuple(TAGS)) else answer


def read_calls(text: str, tool_format: ToolFormat, parameters: Mapping[str, Sequence[str]]) -> list[ToolCall]:
    """The first `MAX_CALLS` calls in a reply's answer. `parameters` gives the names of each tool's."""
    calls = _text_calls(text, parameters) if tool_format == "text" else _native_calls(text)
    return list(islice(calls, MAX_CALLS))


def write_call(call: ToolCall, tool_format: ToolFormat) -> str:
    if tool_format == "hermes":
        content = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        return f"{_OPEN}\n{content}\n{_CLOSE}"
    if tool_format == "qwen3_xml":
        body = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in call.arguments.items())
        return f"{_OPEN}\n<function={call.name}>\n{body}</function>\n{_CLOSE}"
    texts = {name: str(value) for name, value in call.arguments.items()}
    values = {name: f"\n{text}\n" if "\n" in text else text for name, text in texts.items()}
    body = "".join(values.values() if len(values) == 1 else (f"<{n}>{value}</{n}>" for n, value in values.items()))
    return f"<{call.name}>{body}</{call.name}>"


def describe_in_text(tools: Mapping[str, tuple[Sequence[str], str]]) -> str:
    """Explains the `text` format to the policy, from each tool's parameters and description."""
    lines = ["Call a tool by writing its tags:"]
    for name, (parameters, description) in tools.items():
        lines.append(f"{write_call(ToolCall(name, {each: each.upper() for each in parameters}), 'text')} {description}")
    return "\n".join(lines)


def text_before_calls(text: str, tool_format: ToolFormat, names: Iterable[str]) -> str:
    opening = f"<({'|'.join(map(re.escape, names))})( ?/)?>" if tool_format == "text" else _OPEN
    return re.split(opening, text, maxsplit=1)[0].strip()


def as_api_messages(messages: Messages) -> list[dict[str, Any]]:
    """A conversation as an OpenAI-compatible API takes it: calls stand beside the text, and results name their call."""
    converted: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for number, message in enumerate(messages):
        own: dict[str, Any] = dict(message)
        if message["role"] == "assistant" and (calls := read_calls(message["content"], "hermes", {})):
            unanswered = [f"call{number:03}{at:02}" for at in range(len(calls))]
            functions = ({"name": call.name or "unreadable", "arguments": json.dumps(call.arguments)} for call in calls)
            pairs = zip(unanswered, functions, strict=True)
            own["tool_calls"] = [{"id": name, "type": "function", "function": each} for name, each in pairs]
            own["content"] = message["content"].partition(_OPEN)[0].strip() or None
        elif message["role"] == "tool":
            own = {**own, "tool_call_id": unanswered.pop(0)} if unanswered else {**own, "role": "user"}
        converted.append(own)
    return converted


def _text_calls(text: str, parameters: Mapping[str, Sequence[str]]) -> Iterator[ToolCall]:
    at, opening = 0, re.compile(f"<({'|'.join(map(re.escape, parameters))})( ?/)?>")
    while found := opening.search(text, at):
        name, at = found[1], found.end()
        if found[2]:
            yield ToolCall(name)
        elif (end := text.find(f"</{name}>", at)) < 0:
            yield ToolCall(name, problem=f"the call is not closed with </{name}>")
            return
        else:
            body, at = text[at:end], end
            if parameters[name] and body.lstrip().startswith(tuple(f"<{each}>" for each in parameters[name])):
                yield _tagged_call(name, body, rf"<({'|'.join(map(re.escape, parameters[name]))})>", "</{}>")
            else:
                yield ToolCall(name, dict.fromkeys(parameters[name][: bool(body.strip())], _unwrapped(body)))


def _native_calls(text: str) -> Iterator[ToolCall]:
    """Reads either native format, since a reply's own text shows which it is in."""
    at = 0
    while (at := text.find(_OPEN, at)) >= 0:
        at = _SPACE.match(text, at + len(_OPEN)).end()  # type: ignore[union-attr]
        if not (function := _FUNCTION.match(text, at)):
            try:
                content, at = json.JSONDecoder().raw_decode(text, at)
                yield _json_call(content)
            except (ValueError, RecursionError) as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                yield ToolCall("", problem=f"the call is not valid JSON: {cause}")
        elif (end := text.find("</function>", at)) < 0:
            yield ToolCall(function[1], problem="the call is not closed with </function>")
            return
        else:
            yield _tagged_call(function[1], text[function.end() : end], r"<parameter=([\w-]++)>", "</parameter>")
            at = end


_SPACE, _FUNCTION = re.compile(r"\s*"), re.compile(r"<function=([\w-]++)>")


def _json_call(content: Any) -> ToolCall:
    name, arguments = (content.get("name"), content.get("arguments") or {}) if isinstance(content, dict) else (0, 0)
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        return ToolCall("", problem='expected an object with a "name" and an object of "arguments"')
    return ToolCall(name, arguments)


def _tagged_call(name: str, body: str, opening: str, closing: str) -> ToolCall:
    """Reads a body that has only tagged arguments. `closing` is formatted with an argument's name."""
    at, pattern, arguments = 0, re.compile(rf"\s*+{opening}"), {}
    while found := pattern.match(body, at):
        if (end := body.find(tag := closing.format(found[1]), found.end())) < 0:
            return ToolCall(name, problem=f"the argument {found[1]} is not closed with {tag}")
        arguments[found[1]], at = _unwrapped(body[found.end() : end]), end + len(tag)
    if rest := body[at:].strip():
        return ToolCall(name, problem=f"expected the tag of an argument at {rest[:40]!r}")
    return ToolCall(name, arguments)


def _unwrapped(value: str) -> str:
    """A value may begin on the line after its tag, and end on the line before the closing one."""
    return value.removeprefix("\n").removesuffix("\n")
