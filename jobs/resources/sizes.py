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


@dataclass(frozen=True, eq=False)
class ModelSize:
    """The dimensions of a model. Every figure counts numbers, not bytes."""

    config: Any
    """The language model's configuration."""
    parameters: int
    trunk_parameters: int
    """Those of the layers, without the embeddings and the output head."""
    linear_layers: tuple[tuple[str, int, int], ...]
    """The name, input width and output width of each linear layer, except the output head."""
    num_layers: int
    width: int
    vocabulary: int
    num_heads: int
    num_key_heads: int
    head_width: int
    normalizes_heads: bool
    """Whether its queries and keys have norms of their own."""
    windows: tuple[int | None, ...]
    """How many tokens each attention layer sees, or None for all. Linear-attention layers are not listed."""
    linear_attention_width: int
    sequence_state: int
    """What the linear-attention layers keep of a sequence."""
    mlp_width: int
    """The inner width of the MLP that every token goes through. In a mixture, that is the shared expert, if any."""
    experts: Experts
    shares_prefixes: bool

    @property
    def query_width(self) -> int:
        return self.num_heads * self.head_width

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.head_width

    @property
    def token_cache(self) -> int:
        """A token's keys and values, in all layers."""
        return 2 * self.key_width * len(self.windows)

    @property
    def active_parameters(self) -> float:
        """The layers' parameters that one token is multiplied by."""
        return self.trunk_parameters - (1 - self.experts.active / self.experts.count) * self.experts.parameters

    @property
    def linear_parameters(self) -> int:
        return sum(inputs * outputs for _, inputs, outputs in self.linear_layers)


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
    import torch
    from transformers import AutoModel

    from repairgym.actors.attention.tree import AttentionSpec

    config = read_config(model).get_text_config() if isinstance(model, str) else model.llama_config(model.vocabulary)
    with torch.device("meta"):
        trunk = AutoModel.from_config(config)

    def get(name: str, default: int = 0) -> int:
        return int(getattr(config, name, None) or default)

    width, heads, layers = config.hidden_size, config.num_attention_heads, config.num_hidden_layers
    counts = {name: parameter.numel() for name, parameter in trunk.named_parameters()}
    mlp_width, experts = get("intermediate_size", 4 * width), Experts()
    if active := get("num_experts_per_tok"):
        routed = sum(count for name, count in counts.items() if ".experts." in name)
        count = get("num_experts") or get("num_local_experts") or get("n_routed_experts", active)
        experts = Experts(count, active, get("moe_intermediate_size", mlp_width), routed)
        mlp_width = get("shared_expert_intermediate_size")
    window = get("sliding_window") or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    windows = tuple(window if kind == "sliding_attention" else None for kind in kinds if kind != "linear_attention")
    linear_width = get("linear_num_value_heads") * get("linear_value_head_dim")
    head = 0 if getattr(config, "tie_word_embeddings", True) else config.vocab_size * width
    linear = ((name, layer) for name, layer in trunk.named_modules() if isinstance(layer, torch.nn.Linear))
    return ModelSize(
        config=config,
        parameters=sum(counts.values()) + head,
        trunk_parameters=sum(counts.values()) - trunk.get_input_embeddings().weight.numel(),
        linear_layers=tuple((name, layer.in_features, layer.out_features) for name, layer in linear),
        num_layers=layers,
        width=width,
        vocabulary=config.vocab_size,
        num_heads=heads,
        num_key_heads=get("num_key_value_heads", heads),
        head_width=get("head_dim", width // heads),
        normalizes_heads=any(".q_norm." in name for name in counts),
        windows=windows,
        linear_attention_width=linear_width,
        sequence_state=2 * (layers - len(windows)) * linear_width * get("linear_key_head_dim"),
        mlp_width=mlp_width,
        experts=experts,
        shares_prefixes=AttentionSpec.of(config) is not None,
    )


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
