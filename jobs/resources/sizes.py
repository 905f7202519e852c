"""The dimensions of a model that its memory and speed depend on. They come from its configuration alone."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any

from repairgym.actors import LoraConfig, resolve_model_path
from repairgym.common import InputError, as_input_error, local_copy
from repairgym.jobs.recipes.schema import ScratchModel


@dataclass(frozen=True)
class Experts:
    """The routed experts of a mixture. A dense model has none that is active."""

    count: int = 1
    """In each layer."""
    active: int = 0
    """How many of them each token goes to."""
    mlp_width: int = 0
    parameters: int = 0
    """Of all of them, in all layers."""


class ModelSize:
    """The dimensions of the language model that has this configuration. Every figure counts numbers, not bytes."""

    def __init__(self, config: Any) -> None:
        import torch
        from transformers import AutoModel

        from repairgym.actors.attention.tree import AttentionSpec

        def get(name: str, default: int = 0) -> int:
            return int(getattr(config, name, None) or default)

        with torch.device("meta"):
            trunk = AutoModel.from_config(config)
        counts: dict[str, int] = {name: parameter.numel() for name, parameter in trunk.named_parameters()}
        self.config, self.shares_prefixes = config, AttentionSpec.of(config) is not None
        self.width, self.num_layers, self.vocabulary = get("hidden_size"), get("num_hidden_layers"), get("vocab_size")
        self.is_tied = bool(getattr(config, "tie_word_embeddings", True))
        self.parameters = sum(counts.values()) + (0 if self.is_tied else self.vocabulary * self.width)
        linear = ((name, layer) for name, layer in trunk.named_modules() if isinstance(layer, torch.nn.Linear))
        self.linear_layers = [(name, layer.in_features, layer.out_features) for name, layer in linear]
        """The name, input width and output width of each linear layer, except the output head."""
        self.linear_parameters = sum(inputs * outputs for _, inputs, outputs in self.linear_layers)

        self.num_heads = get("num_attention_heads")
        self.num_key_heads = get("num_key_value_heads", self.num_heads)
        self.head_width = get("head_dim", self.width // self.num_heads)
        self.query_width, self.key_width = self.num_heads * self.head_width, self.num_key_heads * self.head_width
        self.normalizes_heads = any(".q_norm." in name for name in counts)
        """Whether its queries and keys have norms of their own."""
        window = get("sliding_window") or None
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * self.num_layers
        self.windows = [window if kind == "sliding_attention" else None for kind in kinds if kind != "linear_attention"]
        """How many tokens each attention layer sees, or None for all. Linear-attention layers are not listed."""
        self.token_cache = 2 * self.key_width * len(self.windows)
        """A token's keys and values, in all layers."""
        self.linear_attention_width = get("linear_num_value_heads") * get("linear_value_head_dim")
        num_linear = self.num_layers - len(self.windows)
        self.sequence_state = 2 * num_linear * self.linear_attention_width * get("linear_key_head_dim")
        """What the linear-attention layers keep of a sequence."""

        self.mlp_width = get("intermediate_size", 4 * self.width)
        """The inner width of the MLP that every token goes through. In a mixture, that is the shared expert, if any."""
        self.experts = Experts()
        if active := get("num_experts_per_tok"):
            routed = sum(count for name, count in counts.items() if ".experts." in name)
            count = get("num_experts") or get("num_local_experts") or get("n_routed_experts", active)
            self.experts = Experts(count, active, get("moe_intermediate_size", self.mlp_width), routed)
            self.mlp_width = get("shared_expert_intermediate_size")
        in_layers: int = sum(counts.values()) - trunk.get_input_embeddings().weight.numel()
        self.active_parameters = in_layers - (1 - self.experts.active / self.experts.count) * self.experts.parameters
        """The layers' parameters that one token is multiplied by."""


@cache
def adapter_parameters(size: ModelSize, lora: LoraConfig) -> int:
    chosen = (layer for layer in size.linear_layers if not lora.modules or layer[0].endswith(lora.modules))
    return lora.rank * sum(inputs + outputs for _, inputs, outputs in chosen)


def read_config(model: str) -> Any:
    from transformers import AutoConfig

    with as_input_error(f"cannot load the model {model}", OSError, ValueError):
        return AutoConfig.from_pretrained(local_copy(resolve_model_path(model), weights=False))


@cache
def size_of(model: str | ScratchModel) -> ModelSize:
    config = read_config(model).get_text_config() if isinstance(model, str) else model.llama_config(model.vocabulary)
    return ModelSize(config)


def check_model(model: str, max_tokens: int, *, is_trained: bool = False, context_tokens: int | None = None) -> str:
    """Raises unless the model can serve, and returns its own configuration as JSON."""
    from repairgym.actors.models import extend_context, quantization_of

    config = read_config(model)
    if is_trained and (method := quantization_of(config)) not in (None, "mxfp4"):
        raise InputError(
            f"{model} is quantised by {method}, and cannot be trained. Use the model that it was made from; "
            "learner.lora.quantization=nf4 holds that in 4 bits"
        )
    extended = deepcopy(config)
    with as_input_error(f"context_tokens, for {model}", ValueError):
        extend_context(extended, context_tokens)
    context = getattr(extended.get_text_config(), "max_position_embeddings", max_tokens)
    if max_tokens > context:
        remedy = f". Lower them, or extend its context with context_tokens={max_tokens}" if is_trained else ""
        raise InputError(
            f"max_prompt_tokens and max_reply_tokens add up to {max_tokens}; {model} takes {context}{remedy}"
        )
    return str(config.to_json_string(use_diff=False))
