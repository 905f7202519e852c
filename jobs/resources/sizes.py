"""The dimensions of a model that its memory depends on. They come from its configuration, without its weights."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from repairgym.actors import LoraConfig, resolve_model_path
from repairgym.common import InputError, as_input_error, local_copy
from repairgym.jobs.recipes.schema import ScratchModel


@dataclass(frozen=True)
class ModelSize:
    """The dimensions of a model. Every figure counts numbers, not bytes."""

    parameters: int
    linear_layers: tuple[tuple[str, int, int], ...]
    """The name, input width and output width of each linear layer, except the output head."""
    num_layers: int
    num_heads: int
    width: int
    vocabulary: int
    layer_activations: int
    """What one layer keeps of one token for the backward pass."""
    token_cache: int
    """A token's keys and values, in all layers."""
    sequence_state: int
    """What the linear-attention layers keep of a sequence."""
    shares_prefixes: bool

    @property
    def linear_parameters(self) -> int:
        return sum(inputs * outputs for _, inputs, outputs in self.linear_layers)

    def adapter_parameters(self, lora: LoraConfig) -> int:
        chosen = (layer for layer in self.linear_layers if not lora.modules or layer[0].endswith(lora.modules))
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
    head_width = get("head_dim", width // heads)
    keys = get("num_key_value_heads", heads) * head_width
    mlp = get("intermediate_size", 4 * width)
    if active := get("num_experts_per_tok"):  # Each active expert also keeps its own copy of its input and output.
        mlp = active * (get("moe_intermediate_size", mlp) + width) + get("shared_expert_intermediate_size")
    num_linear = list(getattr(config, "layer_types", None) or ()).count("linear_attention")
    linear_width = get("linear_num_value_heads") * get("linear_value_head_dim")
    head = 0 if getattr(config, "tie_word_embeddings", True) else config.vocab_size * width
    linear = ((name, layer) for name, layer in trunk.named_modules() if isinstance(layer, torch.nn.Linear))
    return ModelSize(
        parameters=sum(parameter.numel() for parameter in trunk.parameters()) + head,
        linear_layers=tuple((name, layer.in_features, layer.out_features) for name, layer in linear),
        num_layers=layers,
        num_heads=heads,
        width=width,
        vocabulary=config.vocab_size,
        layer_activations=6 * width + max(3 * heads * head_width + 2 * keys, 32 * linear_width) + 4 * mlp,
        token_cache=2 * keys * (layers - num_linear),
        sequence_state=2 * num_linear * linear_width * get("linear_key_head_dim"),
        shares_prefixes=AttentionSpec.of(config) is not None,
    )


def check_model(model: str, max_tokens: int, *, is_trained: bool = False) -> str:
    """Raises unless the model can serve, and returns its configuration as JSON."""
    from repairgym.actors.models import quantization_of

    config = read_config(model)
    if is_trained and (method := quantization_of(config)) not in (None, "mxfp4"):
        raise InputError(
            f"{model} is quantised by {method}, and cannot be trained. Use the model that it was made from; "
            "learner.lora.quantization=nf4 holds that in 4 bits"
        )
    if max_tokens > (context := getattr(config.get_text_config(), "max_position_embeddings", max_tokens)):
        raise InputError(f"max_prompt_tokens and max_reply_tokens add up to {max_tokens}; {model} takes {context}")
    return str(config.to_json_string(use_diff=False))
