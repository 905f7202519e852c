"""How fast a device multiplies matrices, and how much of that a model's passes are."""

import time

import torch


def peak_flops(device: str = "cpu", dtype: torch.dtype = torch.float32) -> float:
    """The best of several large products."""
    size, best = 2048 if device == "cpu" else 8192, float("inf")
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    for _ in range(12):
        began = time.perf_counter()
        (left @ right)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best


def forward_flops(config, num_tokens: float, num_outputs: float, mean_context: float) -> float:
    """Of one pass of a Llama-like model, whose head sees `num_outputs` of the tokens. A backward pass is two more."""
    width, shared_heads = config.hidden_size, config.num_key_value_heads / config.num_attention_heads
    layer = width * ((2 + 2 * shared_heads) * width + 3 * config.intermediate_size + 2 * mean_context)
    return 2 * (num_tokens * config.num_hidden_layers * layer + num_outputs * config.vocab_size * width)
