"""A model's own chat template and tokenizer."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

from repairgym.envs.policy import RAW, Messages
from repairgym.tasks.errors import InputError
from repairgym.tasks.storage import local_copy


@dataclass(frozen=True)
class Decoded:
    text: str
    token_ends: tuple[int, ...]
    """How many characters of the text are complete after each token."""


class Chat:
    def __init__(self, model: str, *, needs_template: bool = True) -> None:
        from transformers import AutoTokenizer, GenerationConfig

        folder = local_copy(model, weights=False)
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {model}: {str(error).splitlines()[0]}") from None
        if (needs_template and not self._tokenizer.chat_template) or self._tokenizer.eos_token_id is None:
            raise InputError(f"the model {model} has no chat template or no end token; use an instruction-tuned one")
        stops = [self._tokenizer.eos_token_id]
        with contextlib.suppress(OSError):  # The file is optional.
            more = GenerationConfig.from_pretrained(folder).eos_token_id
            stops += [] if more is None else [more] if isinstance(more, int) else more
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(stops))

    def prompt_ids(self, messages: Messages) -> tuple[int, ...]:
        if messages[0]["role"] == RAW:
            return tuple(self._tokenizer.encode(messages[0]["content"], verbose=False))
        return self.encode(
            str(self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        )

    def count_tokens(self, messages: Messages) -> int:
        return len(self.prompt_ids(messages))

    def reply_ids(self, text: str) -> tuple[int, ...]:
        """For demonstrations. Sampled text is never tokenised again."""
        return (*self.encode(text), self.stop_ids[0])

    def encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, token_ids: Sequence[int]) -> Decoded:
        from tokenizers.decoders import DecodeStream

        backend, stream = self._tokenizer.backend_tokenizer, DecodeStream(skip_special_tokens=True)
        text, ends = "", []
        for token in token_ids:
            if token not in self.stop_ids:
                text += stream.step(backend, token) or ""
            ends.append(len(text))
        return Decoded(text, tuple(ends))
