"""Policy, critic and reference as one module, so that one DeepSpeed engine shards and saves them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import peft
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM

from repairgym.actors.architectures import has_plain_attention
from repairgym.actors.learner.config import LearnerConfig
from repairgym.actors.learner.packing import MicroBatch

ADAPTER = "default"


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
        self.shares_prefixes = has_plain_attention(self.policy.config)

    def forward(self, batch: MicroBatch, temperature: float, with_reference: bool = False) -> dict[str, Tensor]:
        """`logprobs`, and where they apply `values` and `reference_logprobs`, for each reply token, in float32.

        It is a dict because ZeRO-3 looks for the outputs' tensors in plain containers.
        """
        inputs = {"input_ids": batch.input_ids, "use_cache": False}
        if self.shares_prefixes:
            inputs |= {"position_ids": batch.position_ids, "attention_mask": batch.attention_mask()}
        logprobs, hidden = _logprobs(self.policy, inputs, batch, temperature)
        outputs = {"logprobs": logprobs}
        if self.value_head is not None:
            if self.critic is not None:
                hidden = self.critic(**inputs).last_hidden_state.flatten(0, 1)[batch.outputs]
            outputs["values"] = self.value_head(hidden)[:, 0].float()[batch.output_of_token]
        if with_reference:
            with torch.no_grad(), self._reference() as reference:
                outputs["reference_logprobs"], _ = _logprobs(reference, inputs, batch, temperature)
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


def _logprobs(model: Any, inputs: dict[str, Any], batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor]:
    """Also returns the hidden states that were read. The output head sees only the positions that have a loss.

    They are picked by a hook so that whatever the model does after its head, such as capping logits, still happens.
    """
    picked = []

    def pick(_: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        picked.append(arguments[0].flatten(0, 1)[batch.outputs])
        return picked[0][None]

    with model.get_output_embeddings().register_forward_pre_hook(pick):
        logits = model(**inputs).logits[0].float() / temperature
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
