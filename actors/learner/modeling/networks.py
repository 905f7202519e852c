"""Policy, critic and reference as one module, so that one DeepSpeed engine shards and saves them."""

import contextlib
import copy
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn

from repairgym.actors.attention.tree import AttentionSpec, hidden_states, use_tree_attention
from repairgym.actors.cpu_matmul import prefers_onednn, use_onednn
from repairgym.actors.learner.config import LearnerConfig
from repairgym.actors.learner.distributed import allow_sharded_loading, device_of, dtype_of, rank_set
from repairgym.actors.learner.modeling.experts import divide_experts
from repairgym.actors.learner.modeling.fused import use_fused_kernels
from repairgym.actors.learner.modeling.head import ChunkedHead
from repairgym.actors.learner.modeling.kernels import Kernels
from repairgym.actors.learner.modeling.quantization import QuantizedLinear, quantize
from repairgym.actors.learner.modeling.tiles import tile_mlps
from repairgym.actors.learner.packing import MicroBatch
from repairgym.actors.models import ADAPTER, add_adapter, linear_layers, load_network
from repairgym.rewards.loading.low_rank import factors_of

Output = Literal["logprobs", "values", "reference_logprobs"]
OUTPUTS: tuple[Output, ...] = get_args(Output)


@dataclass(frozen=True)
class Needs:
    """The networks that an objective needs beside the policy."""

    critic: Literal["separate", "shared"] | None = None
    reference: bool = False


class Networks(nn.Module):
    """The policy, with the critic and the reference model if the objective needs them."""

    def __init__(
        self, model: str, config: LearnerConfig, needs: Needs, kernels: Kernels, context_tokens: int | None = None
    ) -> None:
        super().__init__()
        self.needs = needs
        self.policy = _trainable(model, config, context_tokens)
        self.critic = None
        if needs.critic == "separate":
            self.critic = (
                _copy_of_trunk(self.policy) if config.lora else _load(model, config, context_tokens).base_model
            )
        self.value_head = None
        if needs.critic is not None:
            self.value_head = nn.Linear(self.policy.config.get_text_config().hidden_size, 1, dtype=dtype_of(config))
            nn.init.zeros_(self.value_head.weight)
            nn.init.zeros_(self.value_head.bias)
        self.reference = None
        if needs.reference and config.lora is None:
            self.reference = _load(model, config, context_tokens).requires_grad_(False)
        for network in filter(None, (self.policy, self.critic, self.reference)):
            _prepare(network, config, kernels)
        head = self.policy.get_output_embeddings()
        has_plain_head = not isinstance(head, LoraLayer) and factors_of(head) is None
        spec = AttentionSpec.of(self.policy.config) if config.share_prefixes and has_plain_head else None
        ranks = rank_set(config.sequence_parallel, config)
        if spec is None and ranks.size > 1:
            raise ValueError("learner.sequence_parallel does not support an adapter on the output head")
        self.attention = spec and replace(spec, uses_flash=kernels.flash_attention, ranks=ranks)
        """How to attend over a prefix tree. With None, each sample is a row of its own."""
        self.policy_head = self.reference_head = None
        if self.attention is not None:
            for network in filter(None, (self.policy, self.critic, self.reference)):
                use_tree_attention(network)
            self.policy_head = ChunkedHead(self.policy.lm_head.weight, kernels.fused_head)
            self.reference_head = self.reference and ChunkedHead(self.reference.lm_head.weight, kernels.fused_head)
        self.register_state_dict_post_hook(_leave_out_frozen)  # type: ignore[no-untyped-call]

    def forward(self, batch: MicroBatch, temperature: float, names: Collection[Output]) -> dict[str, Tensor]:
        """Computes the named outputs that these networks have, for each action token, in float32.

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
        return {name: batch.of_all_actions(own) for name, own in outputs.items()}

    @contextlib.contextmanager
    def _reference(self) -> Iterator[nn.Module]:
        """The frozen copy of the model or, under LoRA, the policy without the adapter that it trains."""
        # peft's own switches also change which parameters have a gradient, on which DeepSpeed's hooks rest.
        active = {layer: layer.active_adapters for layer in self.policy.modules() if isinstance(layer, LoraLayer)}
        for layer, names in active.items():
            layer._active_adapter = [name for name in names if name != ADAPTER]
        try:
            yield self.policy if self.reference is None else self.reference
        finally:
            for layer, names in active.items():
                layer._active_adapter = names


def _leave_out_frozen(networks: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Keeps frozen weights out of checkpoints. DeepSpeed leaves out only the first name of one that is shared."""
    for name, parameter in networks.named_parameters(remove_duplicate=False):
        if not parameter.requires_grad:
            state.pop(prefix + name, None)


def _hidden(trunk: Any, batch: MicroBatch) -> Tensor:
    """The last hidden states at the positions that predict an action token."""
    if batch.positions is not None and batch.attend is not None:
        return hidden_states(trunk, batch.input_ids, batch.positions, batch.attend).index_select(0, batch.outputs)
    hidden: Tensor = trunk(input_ids=batch.input_ids, use_cache=False).last_hidden_state
    return hidden.flatten(0, 1)[batch.outputs]


def _logprobs(model: Any, head: ChunkedHead | None, batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor]:
    """The log-probability of each action token, and the hidden states that predict them."""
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


def _load(model: str, config: LearnerConfig, context_tokens: int | None) -> Any:
    allow_sharded_loading()
    ranks = rank_set(config.expert_parallel, config)
    experts = ranks.index, ranks.size
    return load_network(model, dtype_of(config), context_tokens=context_tokens, experts=experts).train()


def _trainable(model: str, config: LearnerConfig, context_tokens: int | None) -> Any:
    network = _load(model, config, context_tokens)
    if config.lora is not None:
        frozen = linear_layers(network)
        network = add_adapter(network, config.lora)
        if config.zero_stage == 3 and any(isinstance(module, ParamWrapper) for module in network.modules()):
            raise ValueError("learner.lora.modules names its experts or routers, which needs a zero_stage below 3")
        if config.lora.quantization == "nf4":
            quantize(network, frozen, device_of(config))
    return network


def _copy_of_trunk(policy: Any) -> Any:
    """A critic for a policy with an adapter. It shares all that is frozen, and has an adapter of its own."""
    frozen = [parameter for parameter in policy.parameters() if not parameter.requires_grad]
    quantized = [module for module in policy.modules() if isinstance(module, QuantizedLinear)]
    return copy.deepcopy(policy.base_model, {id(each): each for each in (*frozen, *policy.buffers(), *quantized)})


def _prepare(network: Any, config: LearnerConfig, kernels: Kernels) -> None:
    """Sets how a network computes. None of this changes its weights or their names."""
    if kernels.fused:
        use_fused_kernels(network)
    if not config.gpus and prefers_onednn():
        use_onednn(network)
    expert_ranks = rank_set(config.expert_parallel, config)
    if expert_ranks.size > 1:
        divide_experts(network, expert_ranks)
    if config.mlp_tile_tokens is not None:
        tile_mlps(network, config.mlp_tile_tokens, expert_ranks)
    if config.gradient_checkpointing and any(parameter.requires_grad for parameter in network.parameters()):
        options = {"use_reentrant": False}  # With True, ZeRO-3 keeps all frozen weights gathered to the pass's end.
        network.gradient_checkpointing_enable(options, offload=config.offload_activations and config.gpus > 0)
    # Dropout would make the ratio to the sampler noisy.
    for module in network.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0
