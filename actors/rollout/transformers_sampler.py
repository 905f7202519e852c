"""Sampling with transformers, for where vLLM is not installed.

Samples whose text is the same so far share one row of the batch. So a group's prompt is computed once, rows split
where samples part ways, and a finished sample costs nothing more.
"""

import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from repairgym.actors.attention.tree import AttentionSpec, use_tree_attention
from repairgym.actors.chunks import Adapter, Chunk, check_chunks, merged_tensors, tensor_of
from repairgym.actors.cpu_matmul import prefers_onednn, speed_up_small_batches, use_onednn
from repairgym.actors.models import empty_network, load_network
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.decoding import RowDecoder, SharedDecoder
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampling
from repairgym.envs import Turn
from repairgym.rewards.loading.low_rank import can_hold_factors, set_factors
from repairgym.rewards.loading.transformers_setup import set_up_transformers

_SAMPLES_PER_BUFFER = 16
"""The most samples that share a KV buffer. Attention costs each of them the others' masked tokens too."""
_BLOCK_TOKENS = 256


class TransformersSampler:
    """A `Sampler` that runs a transformers model in this process."""

    takes_adapter = False

    def __init__(self, config: RolloutConfig, model: ModelSource) -> None:
        set_up_transformers(on_gpu=config.gpus > 0)
        self._device = torch.device("cuda" if config.gpus else "cpu")
        dtype = getattr(torch, config.dtype)
        self._merges = dtype == torch.float32  # In bfloat16, merging an adapter would round much of it away.
        if model.has_weights:
            network = load_network(model.path, dtype, context_tokens=model.context_tokens, merged=self._merges)
        else:
            network = empty_network(model.path, dtype, "cpu", context_tokens=model.context_tokens)
        self._network = network.to(self._device).eval()
        self._decoder: type[RowDecoder | SharedDecoder] = RowDecoder
        if AttentionSpec.of(network.config) == AttentionSpec():  # Its every layer is plain causal attention.
            use_tree_attention(network)
            self._decoder = SharedDecoder
        if not config.gpus:
            speed_up_small_batches(network)
            if prefers_onednn():
                use_onednn(network)
        self.version = 0
        self._lock = threading.RLock()

    def paused(self) -> AbstractContextManager[object]:
        """Waits for the batch under way, which this sampler cannot interrupt."""
        return self._lock

    @torch.no_grad()
    def load_weights(self, version: int, chunks: Iterable[Chunk] | None, adapter: Adapter) -> None:
        network, to_merge = self._awake(), dict(adapter)
        for chunk in check_chunks(chunks or (), adapter, network):
            for name in chunk:
                path, _, kind = name.rpartition(".")
                if not self._merges and kind == "weight" and can_hold_factors(layer := network.get_submodule(path)):
                    own = [tensor_of(each).to(layer.weight, copy=True) for each in to_merge.pop(name, ())]
                    set_factors(layer, (own[0], own[1]) if own else None)
            for name, tensor in merged_tensors(chunk, to_merge, self._device, network.dtype):
                network.get_parameter(name).copy_(tensor)
        self.version = version

    @torch.inference_mode()
    def score(self, token_ids: tuple[int, ...]) -> tuple[float, ...]:
        logits = self._decoder(self._awake()).logits_of(token_ids[:-1])
        return tuple(logits.float().log_softmax(-1)[range(len(logits)), list(token_ids[1:])].tolist())

    @torch.inference_mode(False)
    def _awake(self) -> Any:
        return self._network.to(self._device)

    def sleep(self) -> None:
        self._network.cpu()
        torch.cuda.empty_cache()

    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[tuple[Turn, ...]]:
        parts = [
            Prompt(prompt.token_ids, prompt.seeds[start : start + _SAMPLES_PER_BUFFER])
            for prompt in prompts
            for start in range(0, len(prompt.seeds), _SAMPLES_PER_BUFFER)
        ]
        with self._lock:
            tokens, logprobs = self._decode(parts, sampling)
            samples = (self._sample(*row, sampling) for row in zip(tokens.tolist(), logprobs.tolist(), strict=True))
            return [tuple(next(samples) for _ in prompt.seeds) for prompt in prompts]

    @torch.inference_mode()
    def _decode(self, prompts: Sequence[Prompt], sampling: Sampling) -> tuple[Tensor, Tensor]:
        """Each sample's tokens, padded with -1, and their log-probabilities."""
        device, limit, decoder = self._device, sampling.max_tokens, self._decoder(self._awake())
        # Each sample has random numbers of its own, so it does not depend on the rest of the batch.
        draws = torch.tensor(np.stack([np.random.default_rng(s).random(limit) for p in prompts for s in p.seeds]))
        draws = draws.to(device)
        tokens = torch.full((len(draws), limit), -1, device=device)
        logprobs = torch.zeros(len(draws), limit, device=device)
        live = torch.arange(len(draws), device=device)
        rows = torch.tensor([row for row, prompt in enumerate(prompts) for _ in prompt.seeds], device=device)
        stop_ids = torch.tensor(sampling.stop_ids, device=device)
        logits = decoder.start([prompt.token_ids for prompt in prompts])
        for step in range(limit):
            chosen, logprobs[live, step] = _choose(logits.float(), rows, draws[live, step], sampling)
            tokens[live, step] = chosen
            goes_on = ~torch.isin(chosen, stop_ids)
            if step == limit - 1 or not goes_on.any():
                break
            live, vocabulary = live[goes_on], logits.shape[1]
            branches, rows = (rows * vocabulary + chosen)[goes_on].unique(return_inverse=True)
            logits = decoder.advance(branches // vocabulary, branches % vocabulary)
        return tokens, logprobs

    def _sample(self, padded_ids: list[int], logprobs: list[float], sampling: Sampling) -> Turn:
        ids = tuple(token for token in padded_ids if token >= 0)
        turn = Turn("", action_ids=ids, logprobs=tuple(logprobs[: len(ids)]), versions=(self.version,) * len(ids))
        return turn if ids[-1] in sampling.stop_ids else replace(turn, stop_reason="length")


def _choose(logits: Tensor, rows: Tensor, draws: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token and its log-probability for each sample, by inverse transform sampling from its row."""
    logprobs = (logits / (sampling.temperature or 1)).log_softmax(-1)
    if sampling.top_p < 1 and sampling.temperature:
        ranked, tokens = logprobs.exp().sort(descending=True)
        is_beyond = ranked.cumsum(-1) - ranked >= sampling.top_p
        logprobs = logprobs.masked_fill(is_beyond.scatter(-1, tokens, is_beyond), -torch.inf).log_softmax(-1)
    chosen = logprobs.argmax(-1)[rows] if sampling.temperature == 0 else _invert(logprobs.exp(), rows, draws)
    return chosen, logprobs[rows, chosen]


def _invert(weights: Tensor, rows: Tensor, draws: Tensor) -> Tensor:
    """For each draw, the first token at which its row's cumulative weight exceeds that share of the whole.

    It finds a block of tokens and then the token in it, so that no sample needs a cumulative sum of the vocabulary.
    """
    if missing := -weights.shape[1] % _BLOCK_TOKENS:
        weights = pad(weights, (0, missing))
    blocks = weights.unflatten(1, (-1, _BLOCK_TOKENS))
    block, shares = _search(blocks.sum(2)[rows], draws)
    return block * _BLOCK_TOKENS + _search(blocks[rows, block], shares)[0]


def _search(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each share of its row's total falls, and how far into that entry it falls."""
    bounds = pad(weights.cumsum(1, dtype=torch.float64), (1, 0))
    targets = shares.clamp(max=1 - 1e-12)[:, None] * bounds[:, -1:]
    above = torch.searchsorted(bounds, targets, right=True)
    low, high = bounds.gather(1, above - 1), bounds.gather(1, above)
    return above[:, 0] - 1, ((targets - low) / (high - low))[:, 0]
