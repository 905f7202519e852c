"""Says whether a model can be divided between ranks as the learner's settings ask."""

from typing import Any

from repairgym.actors.attention.tree import SHARED_ARCHITECTURES
from repairgym.actors.learner.config import LearnerConfig

_EXPERT_LAYERS = {"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"}


def check_layout(config: LearnerConfig, model: Any) -> None:
    """Raises ValueError, which names the setting, if it cannot. `model` is the language model's configuration."""
    adapted = {name.rpartition(".")[2] for name in config.lora.modules or ()} if config.lora else set()
    is_used = {"sequence_parallel": config.sequence_parallel > 1, "expert_parallel": config.expert_parallel > 1}
    for name, used in (is_used | {"mlp_tile_tokens": config.mlp_tile_tokens is not None}).items():
        if used and model.model_type not in SHARED_ARCHITECTURES:
            raise ValueError(f"learner.{name} does not support models of the type {model.model_type}")
    if is_used["sequence_parallel"] and "linear_attention" in (getattr(model, "layer_types", None) or ()):
        heads = model.linear_num_key_heads
        _check_divides("sequence_parallel", config.sequence_parallel, heads, "key heads of linear attention")
    if is_used["expert_parallel"]:
        count = getattr(model, "num_experts", None) or getattr(model, "num_local_experts", None)
        if not count:
            raise ValueError("learner.expert_parallel is for a mixture of experts, and this model has none")
        _check_divides("expert_parallel", config.expert_parallel, count, "experts")
        if named := adapted & _EXPERT_LAYERS:
            raise ValueError(f"learner.expert_parallel does not support an adapter on the experts' {min(named)}")


def _check_divides(setting: str, size: int, count: int, things: str) -> None:
    if count % size:
        raise ValueError(f"learner.{setting} is {size}, which does not divide the model's {count} {things}")
