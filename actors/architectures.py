"""Which models can share the computation of a prefix exactly."""

from typing import Any


def has_plain_attention(config: Any) -> bool:
    """Full causal attention that honours position ids and any mask."""
    return config.model_type in ("llama", "mistral", "qwen2", "qwen3") and not getattr(config, "sliding_window", None)
