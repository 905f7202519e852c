"""Policy, critic and reference as one module, so that one DeepSpeed engine shards and saves them."""

import contextlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM

from repairgym.actors.attention import can_share_prefixes, hidden_states, use_our_attention
from repairgym.actors.learner.config import LearnerConfig
from repairgym.actors.learner.head import ChunkedHead
from repairgym.actors.learner.packing import MicroBatch

ADAPTER = "default"
Output = Literal["logprobs", "values", "reference_logprobs"]
OUTPUTS: tuple[Output, ...] = get_args(Output)


@dataclass(frozen=True)
class Needs:
    """What an objective wants beside the policy."""

    critic: Literal["separate", "shared"] | None = None
    reference: bool = False


class Networks(nn.Module):
    def __init__(self, model: str, config: LearnerConfig, needs: Needs, dtype: torch.dtype) -> None:
        super().__init__()
        self.needs = needs
        self.policy = _trainable(_load(AutoModelForCausalLM, model, dtype), config)
        self.critic = _trainable(_load(AutoModel, model, dtype), config) if needs.critic == "separate" else None
        self.value_head = None
        if needs.critic is not None:
            self.value_head = nn.Linear(self.policy.config.hidden_size, 1, dtype=dtype)
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
        # Under LoRA the reference is the policy with its adapter off.
        self.reference = None
        if needs.reference and config.lora is None:
            self.reference = _load(AutoModelForCausalLM, model, dtype).requires_grad_(False)
        has_plain_head = not isinstance(self.policy.get_output_embeddings(), LoraLayer)
        self.shares_prefixes = config.share_prefixes and can_share_prefixes(self.policy.config) and has_plain_head
        self.policy_head = self.reference_head = None
        if self.shares_prefixes:
            for network in filter(None, (self.policy, self.critic, self.reference)):
                use_our_attention(network)
            self.policy_head = ChunkedHead(self.policy.lm_head.weight)
            self.reference_head = self.reference and ChunkedHead(self.reference.lm_head.weight)

    def forward(self, batch: MicroBatch, temperature: float, names: Collection[Output]) -> dict[str, Tensor]:
        """Those of these outputs that the networks have, for each reply token, in float32.

        It is a dict because ZeRO-3 looks for the outputs' tensors in plain containers.
        """
        outputs, hidden = {}, None
        if "reference_logprobs" in names and self.needs.reference:
            with torch.no_grad(), self._reference() as reference:
                head = self.reference_head or self.policy_head
                outputs["reference_logprobs"], _ = _logprobs(reference, head, batch, temperature)
        if "logprobs" in names:
            outputs["logprobs"], hidden = _logprobs(self.policy, self.policy_head, batch, temperature)
        if "values" in names and self.value_head is not None:
            if self.critic is not None or hidden is None:
                hidden = _hidden(self.critic or self.policy.base_model, batch)
            outputs["values"] = self.value_head(hidden)[:, 0].float()[batch.output_of_token]
        return outputs

    @contextlib.contextmanager
    def _reference(self) -> Iterator[nn.Module]:
        if self.reference is not None:
            yield self.reference
            return
        adapted = [module for module in self.policy.modules() if isinstance(module, LoraLayer)]
        for layer in adapted:
            layer.set_scale(ADAPTER, 0)
        try:
            yield self.policy
        finally:
            for layer in adapted:
                layer.set_scale(ADAPTER, 1)


def _hidden(trunk: Any, batch: MicroBatch) -> Tensor:
    """At the places that have a loss."""
    if batch.positions is not None and batch.attend is not None:
        return hidden_states(trunk, batch.input_ids, batch.positions, batch.attend).index_select(0, batch.outputs)
    hidden: Tensor = trunk(input_ids=batch.input_ids, use_cache=False).last_hidden_state
    return hidden.flatten(0, 1)[batch.outputs]


def _logprobs(model: Any, head: ChunkedHead | None, batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor]:
    """Also returns the hidden states that were read."""
    if head is not None:
        hidden = _hidden(model.base_model, batch)
        return head(hidden, batch.output_of_token, batch.targets, temperature), hidden
    picked = []

    # With a hook, whatever the model does after its head, such as capping logits, still happens.
    def pick(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        picked.append(arguments[0].flatten(0, 1)[batch.outputs])
        return picked[0][None]

    with model.get_output_embeddings().register_forward_pre_hook(pick):
        logits = model(input_ids=batch.input_ids, use_cache=False).logits[0].float() / temperature
    return logits.log_softmax(-1)[batch.output_of_token, batch.targets], picked[0]


def _load(kind: Any, model: str, dtype: torch.dtype) -> Any:
    loaded = kind.from_pretrained(model, dtype=dtype, attn_implementation="sdpa").train()
    # Dropout would make the ratio to the sampler noisy.
    for module in loaded.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0
    return loaded


def _trainable(model: Any, config: LearnerConfig) -> Any:
    if config.lora is not None:
        modules = list(config.lora.modules) if config.lora.modules else "all-linear"
        adapter = peft.LoraConfig(r=config.lora.rank, lora_alpha=config.lora.alpha, target_modules=modules)
        model = peft.get_peft_model(model, adapter, ADAPTER, autocast_adapter_dtype=False).get_base_model()
    if config.gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": config.zero_stage == 3})
    return model
