"""A model's own chat template and tokenizer."""

import contextlib
import difflib
import json
import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from repairgym.common import InputError, local_copy
from repairgym.envs.agents.tool_calls import NATIVE_TAGS, answer_with_calls, split_native
from repairgym.envs.agents.tools import load_tools, native_tools
from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import RAW, Messages, Turn
from repairgym.envs.prompts.own_calls import HARMONY_TAGS, own_calls_of
from repairgym.envs.prompts.template import ChatTemplate
from repairgym.rewards.loading.tokenizer import keeps_code, load_tokenizer
from repairgym.tasks import TAGS, answer_of


class Chat:
    """Turns messages into a model's token ids, and its sampled ids into text.

    It refuses a template whose turns it cannot join as the template itself would.
    """

    def __init__(self, model: str, env: EnvConfig | None = None) -> None:
        from transformers import GenerationConfig

        env, folder = env or EnvConfig(), local_copy(model, weights=False)
        try:
            self._tokenizer = load_tokenizer(folder)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {model}: {str(error).splitlines()[0]}") from None
        if (env.chat and not self._tokenizer.chat_template) or self._tokenizer.eos_token_id is None:
            raise InputError(f"the model {model} has no chat template or no end token; use an instruction-tuned one")
        if not keeps_code(self._tokenizer):
            problem = "does not give indented code back unchanged, so it cannot repair"
            raise InputError(f"the tokenizer of {model} {problem}")
        self.env = env
        self._options = dict(env.chat_template_kwargs) if env.chat else {}
        tools = native_tools(env)
        if tools and "tools" not in str(self._tokenizer.chat_template):
            raise InputError(f"the chat template of {model} has no tools; set env.agent.tool_format to `text`")
        stops = [self._tokenizer.eos_token_id]
        with contextlib.suppress(OSError):  # The file is optional.
            more = GenerationConfig.from_pretrained(folder).eos_token_id
            stops += more if isinstance(more, list) else [more]
        self.template = ChatTemplate(model, self._tokenizer, self._options, tools, stops)
        self._own_calls = own_calls_of(self.template, folder) if tools else None
        if env.chat:
            has_turns = bool(env.agent or env.entry_point) and env.max_turns > 1
            self.template.check(env.system_prompt, has_turns=has_turns)
            stops = [self.template.end_of_turn, *stops, self.template.end_of_calls if tools else None]
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(stop for stop in stops if stop is not None))

    def check_template_kwargs(self) -> None:
        """Raises for an argument that the template does not mention, since it would ignore a misspelt one."""
        words = sorted(set(re.findall(r"\w+", str(self._tokenizer.chat_template))))
        if unknown := next((name for name in self._options if name not in words), None):
            hint = "".join(f"; did you mean {word!r}?" for word in difflib.get_close_matches(unknown, words, n=1))
            raise InputError(f"env.chat_template_kwargs: the model's chat template has no {unknown!r}{hint}")

    def prompt_ids(self, messages: Messages) -> tuple[int, ...]:
        return self._prompt_ids(json.dumps(messages))

    def prompt_text(self, messages: Messages) -> str:
        """What the prompt's ids spell, with the special tokens."""
        return str(self._tokenizer.decode(self.prompt_ids(messages), skip_special_tokens=False))

    def observation_ids(self, messages: Messages, history: Sequence[Turn]) -> tuple[int, ...]:
        """The tokens between the last turn and the next reply: the new messages, in the template's framing.

        The conversation is never rendered whole again, so its earlier tokens stay exactly as they were sampled.
        """
        if not history:
            return self.prompt_ids(messages)
        new = [*takewhile(lambda message: message["role"] != "assistant", reversed(messages))][::-1]
        new = [{**message, "content": self._as_text(message["content"])} for message in new]
        if not self.env.chat:
            return self.encode("".join(message["content"] for message in new))
        names = []
        if new and new[0]["role"] == "tool":
            names = [call.name for call in split_native(messages[-len(new) - 1]["content"])[1]]
        return self.template.ids_after(history[-1], new, names)

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int:
        earlier = sum(len(turn.observation_ids) + len(turn.action_ids) for turn in history)
        return earlier + len(self.observation_ids(messages, history))

    def reply_ids(self, text: str) -> tuple[int, ...]:
        """A demonstration, as the model would write it after its prompt. Sampled text is never tokenised again.

        It begins with whatever the template puts before a reply, such as empty thinking, and ends the turn.
        """
        if not self.env.chat:
            return (*self.encode(text), self.stop_ids[0])
        if self._own_calls is not None and split_native(text)[1]:
            return self._own_calls.write(text)
        agent = self.env.agent
        answer = answer_with_calls(text, agent.tool_format, load_tools(agent.tools)) if agent else answer_of(text)
        return (*self.encode(self.template.as_reply(text.removesuffix(answer), answer)), self.stop_ids[0])

    def turns_of(self, prompt: Messages, transcript: Messages) -> list[Turn]:
        """A demonstration of several turns, in the tokens that an episode would have if the model wrote it."""
        turns: list[Turn] = []
        for at, message in enumerate(transcript):
            if message["role"] == "assistant":
                observation = self.observation_ids([*prompt, *transcript[:at]], turns)
                turns.append(Turn(message["content"], "stop", observation, self.reply_ids(message["content"])))
        return turns

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, token_ids: Sequence[int]) -> Turn:
        """A reply's `text` and `token_ends`. It begins with the tag that opens thinking, if the template wrote that.

        A reply with calls in the model's own format is rewritten, so none of its text is complete before its end.
        """
        from tokenizers.decoders import DecodeStream

        is_finished = bool(token_ids) and token_ids[-1] in self.stop_ids
        if is_finished and self._own_calls is not None and (rewritten := self._own_calls.read(token_ids)):
            return Turn(rewritten, token_ends=(*[0] * (len(token_ids) - 1), len(rewritten)))
        backend, stream = self._tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=True)
        text, ends = "", []
        for token in token_ids:
            if token not in self.stop_ids:
                text += self._marks.get(token) or stream.step(backend, token) or ""
            ends.append(len(text))
        opening = self.template.opened_thinking if self.env.chat else ""
        if opening and is_finished and TAGS[opening] not in text:  # The model answered without thinking.
            opening = ""
        return Turn(opening + text, token_ends=tuple(len(opening) + end for end in ends))

    def _as_text(self, content: str) -> str:
        """Breaks up special tokens, so that a file or a command's output cannot end a turn or pose as the user."""
        for token in (each.content for each in self._special_tokens):
            content = content.replace(token, f"{token[0]} {token[1:]}")
        return content

    @cached_property
    def _special_tokens(self) -> list[Any]:
        return [each for each in self._tokenizer.added_tokens_decoder.values() if each.special and each.content.strip()]

    @lru_cache(maxsize=1024)  # noqa: B019
    def _prompt_ids(self, messages_json: str) -> tuple[int, ...]:
        """Encodes a prompt. It is cached, as every episode of a group is measured and sampled with the same one."""
        messages = json.loads(messages_json)
        if messages[0]["role"] == RAW:
            return tuple(self._tokenizer.encode(messages[0]["content"], verbose=False))
        return self.encode(self.template.render(messages))

    @cached_property
    def _marks(self) -> dict[int, str]:
        """The special tokens that set off thinking and tool calls. Decoding leaves out all others."""
        added, tags = self._tokenizer.added_tokens_decoder, [*TAGS, *TAGS.values()]
        if self.template.tools:
            tags += NATIVE_TAGS
        if self.env.chat and HARMONY_TAGS[0] in self.template.before_reply:
            tags += HARMONY_TAGS
        return {n: each.content for n, each in added.items() if each.special and any(each.content in t for t in tags)}
