"""Writes an agent's conversation as an OpenAI-compatible API takes it."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from repairgym.envs.agents.tool_calls import MAX_CALLS, split_native
from repairgym.envs.policy import Messages, Turn

_STANDARD = ("role", "content", "tool_calls", "function_call", "refusal", "annotations", "audio")


def as_api_messages(
    messages: Messages, history: Sequence[Turn] = (), unwanted: Collection[str] = ()
) -> list[dict[str, Any]]:
    """Calls stand beside the text, and results name their call.

    The replies of `history` get back the fields that the server gave them, except for the `unwanted` ones.
    """
    replies = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    originals = {number: turn.api_message for number, turn in zip(reversed(replies), reversed(history), strict=False)}
    converted: list[dict[str, Any]] = []
    unanswered: list[str] = []
    for number, message in enumerate(messages):
        own: dict[str, Any] = dict(message)
        if message["role"] == "assistant":
            original = originals.get(number) or {}
            own |= {name: value for name, value in own_fields(original).items() if name not in unwanted}
            own |= _with_calls(message["content"], original, number)
            unanswered = [call["id"] for call in own.get("tool_calls", ())]
        elif message["role"] == "tool":
            own |= {"tool_call_id": unanswered.pop(0)} if unanswered else {"role": "user"}
        converted.append(own)
    return converted


def own_fields(message: Mapping[str, Any]) -> dict[str, Any]:
    """What a server has added to a standard reply, such as `reasoning_content` or `reasoning_details`."""
    return {name: value for name, value in message.items() if name not in _STANDARD and value is not None}


def _with_calls(reply: str, original: Mapping[str, Any], number: int) -> dict[str, Any]:
    """A reply's content and calls, if it has any. A call keeps the id and any signature that the server gave it."""
    said, calls = split_native(reply)
    if not calls:
        return {}
    given = (original.get("tool_calls") or [])[:MAX_CALLS]
    is_original = len(given) == len(calls)
    written = []
    for at, call in enumerate(calls):
        own = {name: value for name, value in given[at].items() if value and name != "index"} if is_original else {}
        # A server would refuse its own arguments if they are not valid JSON, so they are written as they were read.
        function = {"name": call.name or "unreadable", "arguments": json.dumps(call.arguments)}
        function = own.get("function", {}) | function
        written.append({"id": f"call{number:03}{at:02}", "type": "function"} | own | {"function": function})
    has_parts = is_original and isinstance(original.get("content"), list)  # One of them may be the thinking.
    return {"content": original["content"] if has_parts else said or None, "tool_calls": written}
