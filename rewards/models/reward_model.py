"""A trained R_seq or R_line: a language model with a scalar head."""

from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from repairgym.common import local_copy
from repairgym.rewards.loading.low_rank import separate_adapters
from repairgym.rewards.loading.tokenizer import load_tokenizer
from repairgym.rewards.loading.transformers_setup import set_up_transformers
from repairgym.rewards.models.model_card import HEAD_FILE, ModelCard

BATCH_TOKENS = 4096
_MIN_SAVED_TOKENS = 128  # The preamble gets a forward pass of its own only if that saves this many tokens.


class Encoder:
    """Tokenises for both training and scoring. The preamble is tokenised apart, so that texts can share it."""

    def __init__(self, model: str) -> None:
        self._tokenizer = load_tokenizer(local_copy(model, weights=False))

    def __call__(self, texts: Sequence[str]) -> list[tuple[int, ...]]:
        texts = [text.encode(errors="replace").decode() for text in texts]  # A diff may quote bytes that are not UTF-8.
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False) if texts else {"input_ids": []}
        return [tuple(ids) for ids in encoded["input_ids"]]


def pooled_score(values: Tensor, logprobs: Tensor, pooling: Literal["last", "mean"], likelihood: float) -> Tensor:
    """Reduces a reward model's outputs to a score, in the same way for training and for inference.

    `values` are the head's outputs before the text's first token and after each. `logprobs` are of the text's tokens.
    """
    return (values[-1] if pooling == "last" else values.mean()) + likelihood * logprobs.sum()


def load_language_model(folder: str, dtype: torch.dtype) -> Any:
    network = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    if dtype != torch.float32:
        separate_adapters(network, folder)
    return network


class RewardModel:
    """Loads a saved reward model, and scores texts that follow a shared preamble."""

    def __init__(self, folder: str, device: str = "cpu") -> None:
        set_up_transformers(on_gpu=device != "cpu")
        folder = local_copy(folder)
        self.card, self._encode = ModelCard.read(Path(folder)), Encoder(folder)
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        self._model = load_language_model(folder, dtype).to(device).eval()
        self._head = {name: part.float() for name, part in load_file(Path(folder, HEAD_FILE), device).items()}

    def score(self, preamble: str, texts: Sequence[str]) -> list[float]:
        """Scores each text. Equal texts are scored once, and the rest in batches of similar length."""
        distinct = sorted(set(texts), key=lambda text: (-len(text), text))
        start, *rows = self._encode([preamble, *distinct])
        size = max(BATCH_TOKENS // (len(start) + max(map(len, rows), default=0)), 1)
        scores = [score for at in range(0, len(rows), size) for score in self._score(start, rows[at : at + size])]
        by_text = dict(zip(distinct, scores, strict=True))
        return [by_text[text] for text in texts]

    @torch.inference_mode()
    def _score(self, start: tuple[int, ...], rows: list[tuple[int, ...]]) -> list[float]:
        """Scores one batch. Attention is causal, so padding on the right needs no mask."""
        trunk, width, cache = self._model.base_model, max(map(len, rows)), None
        ids = torch.tensor([start + row + (0,) * (width - len(row)) for row in rows], device=self._model.device)
        shared = len(start) - 1 if (len(rows) - 1) * len(start) >= _MIN_SAVED_TOKENS else 0
        if shared:
            cache = trunk(input_ids=ids[:1, :shared], use_cache=True).past_key_values
            cache.reorder_cache(torch.zeros_like(ids[:, 0]))
        output = trunk(input_ids=ids[:, shared:], past_key_values=cache, use_cache=bool(shared))
        hidden = output.last_hidden_state[:, -width - 1 :]
        values = torch.nn.functional.linear(hidden.float(), **self._head)[..., 0]
        logprobs = torch.zeros_like(values)
        if self.card.likelihood:
            logits = self._model.get_output_embeddings()(hidden[:, :-1]).float()
            logprobs = logits.log_softmax(-1).gather(-1, ids[:, len(start) :, None])[..., 0]
        pool = partial(pooled_score, pooling=self.card.pooling, likelihood=self.card.likelihood)
        return [pool(values[n, : len(row) + 1], logprobs[n, : len(row)]).item() for n, row in enumerate(rows)]


load_encoder = lru_cache(maxsize=4)(Encoder)
load_reward_model = lru_cache(maxsize=4)(RewardModel)
