"""Learns how a chat template frames a turn, by rendering short conversations with marks in place of their text."""

import re
import uuid
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from repairgym.common import InputError, as_input_error
from repairgym.envs.agents.tool_calls import ToolCall
from repairgym.envs.agents.tools import split_tools
from repairgym.envs.policy import Messages, Turn
from repairgym.tasks import TAGS

_ASKED = "The question of the user"
_REPLY, _NEXT, _OTHER = (uuid.uuid4().hex for _ in range(3))
"""These marks are random, so that no file or output can hold one. They differ between processes, so none is cached."""
QUESTION = {"role": "user", "content": _ASKED}
_ANSWER = {"role": "assistant", "content": _REPLY}
THINKING_TAG = re.compile("|".join(map(re.escape, [*TAGS, *TAGS.values()])))
USE_TEXT = "set env.agent.tool_format to `text`"


def message_with_calls(calls: Sequence[ToolCall], content: str = "") -> dict[str, Any]:
    """A reply as chat templates take it."""
    functions = ({"name": call.name, "arguments": dict(call.arguments)} for call in calls)
    written = [{"id": _call_id(at), "type": "function", "function": each} for at, each in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": written}


class ChatTemplate:
    """A tokenizer's chat template, with its arguments and tools. `stops` are the end tokens that the model declares."""

    def __init__(
        self,
        model: str,
        tokenizer: Any,
        options: Mapping[str, object],
        tools: list[dict[str, Any]] | None,
        stops: Sequence[int | None],
    ) -> None:
        self.tokenizer, self.tools = tokenizer, tools
        self._model, self._options, self._stops = model, dict(options), tuple(stops)

    def render(self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True) -> str:
        options: dict[str, object] = {"add_generation_prompt": add_generation_prompt, "tokenize": False}
        shown, tools = split_tools([dict(message) for message in messages], self.tools)
        options |= {"tools": tools} if tools else {}
        with as_input_error(f"the chat template of {self._model} refuses the prompt", TemplateError, TypeError):
            return str(self.tokenizer.apply_chat_template(shown, **self._options | options))

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def refusal(self, cause: str) -> InputError:
        return InputError(f"the chat template of {self._model} {cause}")

    def check(self, system_prompt: str | None, *, has_turns: bool) -> None:
        """Raises unless episodes get the tokens that the template would give them, apart from their old thinking."""
        if _ASKED not in self.prompt:
            raise self.refusal("leaves out the text of a message")
        if not has_turns:
            return
        one_turn = "so it suits only episodes of one turn (env.max_turns: 1)"
        if _REPLY not in self.render([QUESTION, _ANSWER, _message("user")]):
            raise self.refusal(f"leaves out earlier replies, {one_turn}")
        if self.end_of_turn is None or self._end_of_earlier_turn is None:
            raise self.refusal(f"ends a reply with no token of its own, {one_turn}")
        start = [QUESTION] if system_prompt is None else [{"role": "system", "content": system_prompt}, QUESTION]
        if cause := self._fault_in_joining(start, [_ANSWER, _message("user")]):
            raise self.refusal(f"{cause}, {one_turn}")
        if self.tools:
            exchange = self._exchange([_message("tool")], [])
            if _NEXT not in self._after_reply(exchange):
                raise self.refusal(f"leaves out the results of tools; {USE_TEXT}")
            if cause := self._fault_in_joining(start, exchange):
                raise self.refusal(f"{cause} after a tool's result; {USE_TEXT}")

    def ids_after(self, turn: Turn, new: Messages, names: Sequence[str]) -> tuple[int, ...]:
        """The tokens from a turn to the next reply. `names` are those of the tools that the turn called.

        A turn that has stopped keeps the end token that it sampled, in place of the template's.
        """
        has_results = bool(self.tools and new) and new[0]["role"] == "tool"
        ids = self.encode(self._after_reply(self._exchange(new, names) if has_results else [_ANSWER, *new]))
        end = self.end_of_calls if has_results else self._end_of_earlier_turn
        if end not in ids:
            return ids
        at = ids.index(end)
        if turn.stop_reason != "stop":
            return ids[at:] if has_results else ids
        lacks_header = self._ends_with_next_header and turn.action_ids[-1:] != (end,)
        return ids[at:] if lacks_header else ids[at + 1 :]

    def as_reply(self, thinking: str, answer: str) -> str:
        """What the model writes between its prompt and its end token. The answer is never inside open thinking."""
        opening, closing = self.before_reply, self._after_answer
        own_tags = [tag for tag in TAGS.values() if tag in opening]
        if not any(tag in thinking for tag in own_tags):
            return opening + thinking + answer + closing
        if self.opened_thinking and thinking.lstrip().startswith(self.opened_thinking):
            thinking = thinking.lstrip().removeprefix(self.opened_thinking).removeprefix(self._space_after_prompt)
        return thinking + answer + closing

    def continuation(self, whole: str) -> str:
        """The part of a rendered question and reply that the model would write after its prompt."""
        rest, header = whole.partition(_ASKED)[2], self.prompt.partition(_ASKED)[2]
        if rest.startswith(header):
            return rest.removeprefix(header)
        # The prompt has thinking tags that a stored reply lacks, or has in another form.
        rest = rest.removeprefix(THINKING_TAG.split(header)[0])
        if not self.opened_thinking:
            return rest
        rest, closing = rest.removeprefix(self.opened_thinking), TAGS[self.opened_thinking]
        return rest if closing in rest else closing + rest

    @cached_property
    def prompt(self) -> str:
        """The prompt for `QUESTION`."""
        return self.render([QUESTION])

    @cached_property
    def opened_thinking(self) -> str:
        """The tag with which a prompt opens thinking, if it does."""
        return _opened_thinking(self.prompt)

    @cached_property
    def before_reply(self) -> str:
        """What stands between the prompt and an answer without thinking, such as empty thinking or a channel."""
        whole = self.render([QUESTION, _ANSWER], add_generation_prompt=False)
        if not (whole.startswith(self.prompt) or self.opened_thinking):
            return ""
        before, found, _ = self.continuation(whole).partition(_REPLY)
        if not found:
            return TAGS.get(self.opened_thinking, "")
        if self.opened_thinking and TAGS[self.opened_thinking] not in before:
            before += TAGS[self.opened_thinking]
        return before if before.strip() else ""

    @cached_property
    def end_of_turn(self) -> int | None:
        """The token with which a model ends its reply. Gemma's and Phi's, for instance, is not their EOS.

        Command's reply has two closing tokens, of which it stops at the second. GLM's has none, and stops at the next
        message's header.
        """
        pairs = zip(self.encode(self._after_last_reply), self.encode(self._after_earlier_reply), strict=False)
        shared = (token for token, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        declared = next((token for token in shared if token in self._stops), None)
        if declared is not None:
            return declared
        if not self._ends_with_next_header:
            return self._first_added(self._after_last_reply)
        first = self.encode(self._after_earlier_reply.lstrip())[:1]
        return first[0] if first and first[0] in self._added else None

    @cached_property
    def end_of_calls(self) -> int | None:
        """The token with which a model ends a reply that calls tools. gpt-oss has one for that alone."""
        exchange = self._exchange([_message("tool")], [])
        ids = self.encode(self._after_reply(exchange).partition(_NEXT)[0])
        ends = (token for token in ids if token in (self.end_of_turn, *self._stops))
        last = self.render([QUESTION, exchange[0]], add_generation_prompt=False).rpartition(_REPLY)[2]
        closing = [token for token in self.encode(last) if token in self._added and token in ids]
        return next(ends, closing[-1] if closing else self._end_of_earlier_turn)

    @cached_property
    def writes_calls(self) -> bool:
        """Whether it renders a message's `tool_calls`. Some templates expect the calls in its text."""
        call = message_with_calls([ToolCall("view", {"path": _REPLY})])
        try:
            return _REPLY in self.render([QUESTION, call], add_generation_prompt=False)
        except InputError as error:
            raise self.refusal(f"cannot write a tool call ({error.__context__}); {USE_TEXT}") from None

    def _fault_in_joining(self, start: Messages, exchange: list[dict[str, Any]]) -> str | None:
        """Compares a conversation that has an exchange twice with the pieces from which an episode is joined."""
        piece, whole = self._after_reply(exchange), self.render([*start, *exchange, *exchange])
        if _NEXT not in piece or whole.count(_NEXT) < 2:
            return "leaves out a message"
        if not whole.startswith(self.render(start).partition(_ASKED)[0]):
            return "rewrites the first prompt in later turns"
        if whole.rpartition(_REPLY)[2] != piece or piece.partition(_NEXT)[0] not in whole.partition(_NEXT)[0]:
            return "frames a message by its place in the conversation"
        if _opened_thinking(piece) != self.opened_thinking:
            return "opens thinking in only some turns"
        return None

    def _exchange(self, new: Messages, names: Sequence[str]) -> list[dict[str, Any]]:
        """A stand-in for a reply with calls, and the messages after it. Some templates show only a call's result."""
        results = [message["content"] for message in new if message["role"] == "tool"]
        if len(results) > 1 and not self._takes_several_calls:
            results = ["\n\n".join(results)]
        return [*self._calls_and_results(results, names), *(each for each in new if each["role"] != "tool")]

    def _calls_and_results(self, results: Sequence[str], names: Sequence[str]) -> list[dict[str, Any]]:
        padded = [*names, *[""] * len(results)][: len(results)]
        calls = [ToolCall(name if re.fullmatch(r"[\w.:-]+", name) else "unknown", {"path": _REPLY}) for name in padded]
        answers = [
            {"role": "tool", "content": result, "name": call.name, "tool_call_id": _call_id(at)}
            for at, (call, result) in enumerate(zip(calls, results, strict=True))
        ]
        return [message_with_calls(calls, "" if self.writes_calls else _REPLY), *answers]

    @cached_property
    def _takes_several_calls(self) -> bool:
        try:
            shown = self._after_reply(self._calls_and_results([_NEXT, _OTHER], []))
        except InputError:
            return False
        return _NEXT in shown and _OTHER in shown

    def _after_reply(self, exchange: Sequence[Mapping[str, Any]]) -> str:
        _, found, after = self.render([QUESTION, *exchange]).rpartition(_REPLY)
        return after if found else ""

    @cached_property
    def _after_last_reply(self) -> str:
        return self.render([QUESTION, _ANSWER], add_generation_prompt=False).partition(_REPLY)[2]

    @cached_property
    def _after_earlier_reply(self) -> str:
        try:
            return self._after_reply([_ANSWER, _message("user")]).partition(_NEXT)[0]
        except InputError:  # It takes only one turn.
            return ""

    @cached_property
    def _after_answer(self) -> str:
        """What the model writes between its answer and its end token, if that is more than whitespace."""
        if self.end_of_turn not in self._added:
            return ""
        before, found, _ = self._after_last_reply.partition(self._added[self.end_of_turn])
        return before if found and before.strip() else ""

    @cached_property
    def _end_of_earlier_turn(self) -> int | None:
        """gpt-oss and Olmo end the last reply with one token, and earlier replies with another."""
        if self.end_of_turn in self.encode(self._after_earlier_reply):
            return self.end_of_turn
        return self._first_added(self._after_earlier_reply)

    @cached_property
    def _ends_with_next_header(self) -> bool:
        return self._first_added(self._after_last_reply) is None

    @cached_property
    def _space_after_prompt(self) -> str:
        return self.prompt.removeprefix(self.prompt.rstrip())

    @cached_property
    def _added(self) -> dict[int | None, str]:
        return {n: each.content for n, each in self.tokenizer.added_tokens_decoder.items() if each.content.strip()}

    def _first_added(self, text: str) -> int | None:
        return next((token for token in self.encode(text) if token in self._added), None)


def _message(role: str) -> dict[str, str]:
    return {"role": role, "content": _NEXT}


def _call_id(number: int) -> str:
    """Mistral's templates take only ids of nine characters."""
    return f"call{number:05}"


def _opened_thinking(prompt: str) -> str:
    return next((opening for opening in TAGS if prompt.rstrip().endswith(opening)), "")
