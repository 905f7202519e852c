"""The embedded sampler.

Samples whose text is the same so far share one row of the batch. So a group's prompt is computed once, rows split
where samples part ways, and a finished sample costs nothing more.
"""

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
import transformers
from torch import Tensor

from repairgym.actors.architectures import has_plain_attention
from repairgym.actors.experience import Sample
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.manifest import Manifest
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampling


class TransformersSampler:
    def __init__(self, config: RolloutConfig, model: ModelSource) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._device = torch.device("cuda" if config.gpus else "cpu")
        factory, dtype = transformers.AutoModelForCausalLM, getattr(torch, config.dtype)
        if model.has_weights:
            network = factory.from_pretrained(model.path, dtype=dtype)
        else:
            network = factory.from_config(transformers.AutoConfig.from_pretrained(model.path), dtype=dtype)
        self._network = network.to(self._device).eval()
        self._manifest = Manifest(model.path)
        self.version = 0

    @torch.no_grad()
    def load_weights(self, version: int, chunks: Iterable[bytes]) -> None:
        parameters = dict(self._network.named_parameters())
        for chunk in self._manifest.check(chunks):
            for name, tensor in safetensors.torch.load(chunk).items():
                parameters[name].copy_(tensor)
        self.version = version

    @torch.inference_mode()
    def sample(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[tuple[Sample, ...]]:
        device, limit = self._device, sampling.max_tokens
        inputs, mask, positions, cache = self._start([prompt.token_ids for prompt in prompts])
        # Each sample has random numbers of its own, so it does not depend on the rest of the batch.
        draws = torch.tensor(np.stack([np.random.default_rng(s).random(limit) for p in prompts for s in p.seeds]))
        draws = draws.to(device)
        tokens = torch.full((len(draws), limit), -1, device=device)
        logprobs = torch.zeros(len(draws), limit, device=device)
        live = torch.arange(len(draws), device=device)
        rows = torch.tensor([row for row, prompt in enumerate(prompts) for _ in prompt.seeds], device=device)
        stop_ids = torch.tensor(sampling.stop_ids, device=device)
        for step in range(limit):
            output = self._network(
                input_ids=inputs,
                attention_mask=mask,
                position_ids=positions,
                past_key_values=cache,
                use_cache=True,
                logits_to_keep=1,
            )
            cache, logits = output.past_key_values, output.logits[:, -1].float()
            chosen, logprobs[live, step] = _choose(logits, rows, draws[live, step], sampling)
            tokens[live, step] = chosen
            goes_on = ~torch.isin(chosen, stop_ids)
            if not goes_on.any():
                break
            live, vocabulary = live[goes_on], logits.shape[1]
            branches, rows = (rows * vocabulary + chosen)[goes_on].unique(return_inverse=True)
            parents, inputs = branches // vocabulary, (branches % vocabulary)[:, None]
            if not torch.equal(parents, torch.arange(len(mask), device=device)):
                cache.reorder_cache(parents)
            mask, positions = torch.cat([mask[parents], torch.ones_like(inputs)], 1), positions[parents, -1:] + 1
        samples = (self._sample(*row, sampling) for row in zip(tokens.tolist(), logprobs.tolist(), strict=True))
        return [tuple(next(samples) for _ in prompt.seeds) for prompt in prompts]

    def _start(self, prompts: list[tuple[int, ...]]) -> tuple[Tensor, Tensor, Tensor, Any]:
        """Inputs, mask, positions and cache for the first step. What all prompts begin with is computed once."""
        # The padding then sits after that part, where a sliding window or a recurrent state would count it.
        can_share = len(prompts) > 1 and has_plain_attention(self._network.config)
        shared = len(os.path.commonprefix([ids[:-1] for ids in prompts])) if can_share else 0  # noqa: RUF071
        width, cache = max(map(len, prompts)), None
        padded = [ids[:shared] + (-1,) * (width - len(ids)) + ids[shared:] for ids in prompts]
        ids = torch.tensor(padded, device=self._device)
        mask = (ids >= 0).long()
        if shared:
            cache = self._network(input_ids=ids[:1, :shared], use_cache=True, logits_to_keep=1).past_key_values
            cache.reorder_cache(torch.zeros(len(prompts), dtype=torch.long, device=self._device))
        return ids[:, shared:].clamp(min=0), mask, (mask.cumsum(1) - 1).clamp(min=0)[:, shared:], cache

    def _sample(self, padded_ids: list[int], logprobs: list[float], sampling: Sampling) -> Sample:
        ids = tuple(token for token in padded_ids if token >= 0)
        has_stopped = ids[-1] in sampling.stop_ids
        return Sample(ids, tuple(logprobs[: len(ids)]), "stop" if has_stopped else "length", self.version)


def _choose(logits: Tensor, rows: Tensor, draws: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token and its log-probability for each sample, by inverting the distribution function of its row."""
    logprobs = (logits / (sampling.temperature or 1)).log_softmax(-1)
    if sampling.top_p < 1 and sampling.temperature:
        ranked, tokens = logprobs.exp().sort(descending=True)
        is_beyond = ranked.cumsum(-1) - ranked >= sampling.top_p
        logprobs = logprobs.masked_fill(is_beyond.scatter(-1, tokens, is_beyond), -torch.inf).log_softmax(-1)
    if sampling.temperature == 0:
        chosen = logprobs.argmax(-1)[rows]
    else:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)[rows]
        chosen = torch.searchsorted(cumulative, draws[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return chosen, logprobs[rows, chosen]
