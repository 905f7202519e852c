"""How fast a device multiplies matrices, and how much of that a model's passes are.

Run as a script, it compares torch's default library on this CPU with oneDNN.
"""

import json
import time

import torch

from repairgym.actors.cpu_matmul import prefers_onednn, use_onednn


def peak_flops(device: str = "cpu", dtype: torch.dtype = torch.float32) -> float:
    """The rate of large products, in the library that RepairGym uses on this device."""
    return _rate(device, dtype, in_onednn=device == "cpu" and prefers_onednn())


@torch.no_grad()
def _rate(device: str, dtype: torch.dtype, in_onednn: bool) -> float:
    """The best of several large products."""
    size, best = 2048 if device == "cpu" else 8192, float("inf")
    layer = torch.nn.Linear(size, size, bias=False, device=device, dtype=dtype)
    inputs = torch.randn_like(layer.weight)
    if in_onednn:
        use_onednn(layer)
    for _ in range(12):
        began = time.perf_counter()
        layer(inputs)[0, 0].item()
        best = min(best, time.perf_counter() - began)
    return 2 * size**3 / best


def forward_flops(config, num_tokens: float, num_outputs: float, mean_context: float) -> float:
    """Of one pass of a Llama-like model, whose head sees `num_outputs` of the tokens. A backward pass is two more."""
    width, shared_heads = config.hidden_size, config.num_key_value_heads / config.num_attention_heads
    layer = width * ((2 + 2 * shared_heads) * width + 3 * config.intermediate_size + 2 * mean_context)
    return 2 * (num_tokens * config.num_hidden_layers * layer + num_outputs * config.vocab_size * width)


if __name__ == "__main__":
    default, onednn = (_rate("cpu", torch.float32, in_onednn) / 1e9 for in_onednn in (False, True))
    rates = {"default_gflops": round(default), "onednn_gflops": round(onednn), "ratio": round(onednn / default, 2)}
    print(json.dumps(rates | {"uses_onednn": prefers_onednn()}))
