"""Reads the tool calls in a reply, and writes them, in plain text and in the native formats of the Qwen models.

| `text` | `<view>a.py</view>`, or `<view><path>a.py</path><start>9</start></view>` |
| `hermes` | `<tool_call>{"name": "view", "arguments": {"path": "a.py"}}</tool_call>` |
| `qwen3_xml` | `<tool_call><function=view><parameter=path>a.py</parameter></function></tool_call>` |

An endpoint's calls, and those that a model's own parser reads, are rewritten as `hermes`. Qwen's formats are read here
because transformers' parser strips the indentation from a value, and vLLM's ends one at any `</parameter>` inside it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from repairgym.envs.config import ToolFormat
from repairgym.tasks.replies.thinking import TAGS, answer_of

MAX_CALLS = 16
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
NATIVE_TAGS = (_OPEN, _CLOSE, "<function=", "</function>", "<parameter=", "</parameter>")
_FUNCTION = re.compile(r"\s*+<function=([\w.:-]++)(?:>|(?=\s*+</function>))")
_NATIVE_START = re.compile(r"<tool_call>\s*+|(?=<function=[\w.:-]++>)")
_FUNCTION_END = re.compile(r"\s*+</(?:function|tool_call)>")
_PARAMETER = re.compile(r"\s*+< *parameter *= *([^<>\s]++) *>")
_VALUE_ENDS = (
    r"(?<=\n)</parameter>(?=\n)",
    r"< */ *parameter *>(?=\s*+(?:< *parameter *=|</function>|</tool_call>|\Z))",
    # The rest end a value whose own closing tag is missing.
    r"(?<=\n)(?=<parameter=)",
    r"(?=</function>\s*+(?:</?tool_call>|<function=|\Z))",
    r"(?<=\n)(?=</tool_call>\s*+(?:<tool_call>|\Z))",
)
_BLOCK_END = re.compile("|".join(_VALUE_ENDS))
"""Ends a value that begins on a line of its own. A tag in the middle of it is part of the value."""
_INLINE_END = re.compile("|".join([*_VALUE_ENDS, "(?=<parameter=)"]))


@dataclass(frozen=True)
class ToolCall:
    """One call of a tool. If it cannot be read, `problem` tells the policy why."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None


def answer_with_calls(reply: str, tool_format: ToolFormat, names: Iterable[str]) -> str:
    """A reply without its thinking. A tag that would end thinking is only text if it is inside a call."""
    answer = answer_of(reply)
    tags = "|".join(map(re.escape, names)) if tool_format == "text" else r"tool_call|function(?:=[\w.:-]+)?"
    before, after = (re.findall(f"<(/?(?:{tags}))>", part) for part in (reply.removesuffix(answer), answer))
    is_in_call = before and after and after[0] == f"/{before[-1].partition('=')[0]}"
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
    opening = f"<({'|'.join(map(re.escape, names))})( ?/)?>" if tool_format == "text" else _NATIVE_START
    return re.split(opening, text, maxsplit=1)[0].strip()


def split_native(reply: str) -> tuple[str, list[ToolCall]]:
    """What a reply in a native format says before its calls, with any thinking, and the calls."""
    answer = answer_with_calls(reply, "hermes", ())
    said = reply.removesuffix(answer) + _NATIVE_START.split(answer, maxsplit=1)[0]
    return said.strip(), read_calls(answer, "hermes", {})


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
                yield _tagged_call(name, body, parameters[name])
            else:
                yield ToolCall(name, dict.fromkeys(parameters[name][: bool(body.strip())], _unwrapped(body)))


def _native_calls(text: str) -> Iterator[ToolCall]:
    """Reads either native format, since a reply's own text shows which it is in."""
    at = 0
    while start := _NATIVE_START.search(text, at):
        at = start.end()
        if function := _FUNCTION.match(text, at):
            call, at = _xml_call(function[1], text, function.end())
            yield call
            continue
        try:
            content, at = json.JSONDecoder().raw_decode(text, at)
            yield _json_call(content)
        except (ValueError, RecursionError) as error:
            cause = error.msg if isinstance(error, json.JSONDecodeError) else error
            yield ToolCall("", problem=f"the call is not valid JSON: {cause}")


def _xml_call(name: str, text: str, at: int) -> tuple[ToolCall, int]:
    """Reads a call's arguments from `at`, and says where it ends.

    Qwen3-Coder often leaves out a tag, which is forgiven where the next tag shows what was meant. A call that was cut
    off is never run.
    """

    def unreadable(problem: str) -> tuple[ToolCall, int]:
        end = text.find("</function>", at)
        return ToolCall(name, problem=problem), len(text) if end < 0 else end

    arguments: dict[str, str] = {}
    while parameter := _PARAMETER.match(text, at):
        key, at = parameter[1], parameter.end()
        end = (_BLOCK_END if text.startswith("\n", at) else _INLINE_END).search(text, at)
        if end is None or (not end[0] and "</parameter>" in text[at : end.start()]):
            return unreadable(f"the argument {key} does not end with </parameter>")
        if key in arguments:
            return unreadable(f"the argument {key} is given twice")
        arguments[key], at = _unwrapped(text[at : end.start()]), end.end()
    if closing := _FUNCTION_END.match(text, at):
        return ToolCall(name, arguments), closing.end()
    if rest := text[at:].strip():
        return unreadable(f"expected the tag of an argument at {rest[:40]!r}")
    return unreadable("the call is not closed with </function>")


def _json_call(content: Any) -> ToolCall:
    name, arguments = (content.get("name"), content.get("arguments") or {}) if isinstance(content, dict) else (0, 0)
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        return ToolCall("", problem='expected an object with a "name" and an object of "arguments"')
    return ToolCall(name, arguments)


def _tagged_call(name: str, body: str, parameters: Sequence[str]) -> ToolCall:
    """Reads a body that has only tagged arguments."""
    at, pattern, arguments = 0, re.compile(rf"\s*+<({'|'.join(map(re.escape, parameters))})>"), {}
    while found := pattern.match(body, at):
        if (end := body.find(tag := f"</{found[1]}>", found.end())) < 0:
            return ToolCall(name, problem=f"the argument {found[1]} is not closed with {tag}")
        arguments[found[1]], at = _unwrapped(body[found.end() : end]), end + len(tag)
    if rest := body[at:].strip():
        return ToolCall(name, problem=f"expected the tag of an argument at {rest[:40]!r}")
    return ToolCall(name, arguments)


def _unwrapped(value: str) -> str:
    """A value may begin on the line after its tag, and end on the line before the closing one."""
    return value.removeprefix("\n").removesuffix("\n")
