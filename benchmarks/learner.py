"""The learner alone, on random weights and tokens: each fast path on and off. It takes a GPU if there is one.

It needs neither Ray nor a download. On a CPU, peak memory is the process's, so it is only right for the first arm.
"""

import argparse
import contextlib
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from matrices import forward_flops, peak_flops
from peft.tuners.lora import LoraLayer
from random_model import SIZES, save_random_model
from torch.nn.attention import current_flash_attention_impl
from transformers import AutoConfig

from repairgym.actors.experience import Experience, Trajectory
from repairgym.actors.learner import distributed
from repairgym.actors.learner.config import GrpoConfig, LearnerConfig, LoraConfig
from repairgym.actors.learner.learner import Learner
from repairgym.actors.learner.modeling import kernels, networks
from repairgym.actors.learner.modeling.head import ChunkedHead
from repairgym.actors.learner.modeling.networks import Networks
from repairgym.actors.models import ADAPTER
from repairgym.envs.policy import Turn

ON_GPU = torch.cuda.is_available()
LORA = {"lora": LoraConfig()}


@contextlib.contextmanager
def scaled_to_zero(owner: Networks):
    """A reference pass that computes the adapter, and multiplies it by zero."""
    layers = [module for module in owner.policy.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale(ADAPTER, 0)
    yield owner.policy
    for layer in layers:
        layer.set_scale(ADAPTER, 1)


@dataclass(frozen=True)
class Arm:
    settings: dict = field(default_factory=dict)
    change: contextlib.AbstractContextManager = field(default_factory=contextlib.nullcontext)
    """Turns a fast path off that has no setting, or on where a CPU does without it."""


def head_with(is_fused: bool) -> contextlib.AbstractContextManager:
    return patch.object(networks, "ChunkedHead", lambda weight, _: ChunkedHead(weight, is_fused))


ARMS = {
    "shared": Arm(),
    "no-flash-attention": Arm({"flash_attention": False}),
    "no-flash-attention-3": Arm(change=patch.object(kernels, "has_flash_attention_3", lambda: False)),
    "no-fused-kernels": Arm({"fused_kernels": False}),
    "no-fused-head": Arm(change=head_with(is_fused=False)),
    "fused-head": Arm(change=head_with(is_fused=True)),
    "lora": Arm(LORA),
    "lora-in-reference": Arm(LORA, patch.object(Networks, "_reference", scaled_to_zero)),
    "checkpointing": Arm({"gradient_checkpointing": True}),
    "mlp-tiles": Arm({"gradient_checkpointing": True, "mlp_tile_tokens": 2048 if ON_GPU else 128}),
    "offloaded-activations": Arm({"gradient_checkpointing": True, "offload_activations": True}),
    "plain": Arm({"share_prefixes": False}),
}
"""The first has every fast path of its device. A CPU has no FlashAttention and fuses nothing unless it is told to."""


def random_groups(num_prompts: int, prompt_tokens: int, num_samples: int, reply_tokens: int) -> list[Experience]:
    rng = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(49152), k=count))

    def group() -> Experience:
        logprobs, versions = (-11.0,) * reply_tokens, (-1,) * reply_tokens
        turns = [Turn("", "length", (), tokens(reply_tokens), logprobs, (), versions) for _ in range(num_samples)]
        return Experience.of(tokens(prompt_tokens), [Trajectory.of([turn], [rng.random()]) for turn in turns])

    return [group() for _ in range(num_prompts)]


def step(learner: Learner, groups: list[Experience]) -> None:
    learner.step([list(range(len(groups)))], *groups)


def profile(learner: Learner, groups: list[Experience]) -> dict[str, float]:
    """Each kind of operation's share of a step."""
    with torch.profiler.profile() as profiler:
        step(learner, groups)
    kinds, times = {"attention": "attention", "aten::mm": "matrix_products", "addmm": "matrix_products"}, Counter()
    for event in profiler.key_averages():
        kind = next((kind for word, kind in (kinds | {"adam": "optimizer"}).items() if word in event.key), "other")
        if event.device_type == torch.autograd.DeviceType.CPU:
            times[kind] += event.self_device_time_total if ON_GPU else event.self_cpu_time_total
    return {kind: round(own / times.total(), 2) for kind, own in times.most_common()}


def measure(learner: Learner, groups: list[Experience], steps: int) -> tuple[float, float]:
    """A step's seconds, and the gigabytes that it needs beyond weights and optimizer."""
    step(learner, groups if steps > 1 or ON_GPU else random_groups(1, 8, 2, 8))
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    resting, began = torch.cuda.memory_allocated() if ON_GPU else psutil.Process().memory_info().rss, time.monotonic()
    for _ in range(steps):
        step(learner, groups)
    if ON_GPU:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() if ON_GPU else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (time.monotonic() - began) / steps, (peak - resting) / 1e9


def needed_flops(model, prompts: int, prompt_tokens: int, samples: int, reply_tokens: int, passes: int) -> float:
    """With each prompt once. The reference is one pass and the policy's gradient three, or two for an adapter's."""
    outputs = prompts * samples * reply_tokens
    of_prompts = forward_flops(model, prompts * prompt_tokens, 0, prompt_tokens / 2)
    return passes * (of_prompts + forward_flops(model, outputs, outputs, prompt_tokens + reply_tokens / 2))


def measure_shapes(learner: Learner, model, peak: float, options: argparse.Namespace) -> Iterator[dict]:
    for shape in options.shape or [[8, 2048, 8, 256] if ON_GPU else [2, 256, 8, 32]]:
        prompts, prompt_tokens, samples, reply_tokens = shape
        flops = needed_flops(model, *shape, passes=3 if learner._config.lora else 4)
        try:
            seconds, gigabytes = measure(learner, groups := random_groups(*shape), options.steps)
        except torch.OutOfMemoryError:
            print(f"it runs out of memory on {shape}", file=sys.stderr)
            return
        figures = {"seconds": seconds, "gigabytes": gigabytes, "teraflops_needed": flops / 1e12}
        figures["sample_tokens_a_second"] = prompts * samples * (prompt_tokens + reply_tokens) / seconds
        figures["share_of_peak"] = flops / seconds / peak
        row = {"shape": shape, **{name: round(value, 2) for name, value in figures.items()}}
        yield row | ({"profile": profile(learner, groups)} if options.profile else {})


def main(options: argparse.Namespace, scratch: Path) -> None:
    folder = options.model or save_random_model(options.size, scratch, options.layers)
    model, config = AutoConfig.from_pretrained(folder), LearnerConfig(gpus=int(ON_GPU), **json.loads(options.learner))
    listener = distributed.listen("127.0.0.1")
    learner = Learner(config, 0, listener.getsockname(), listener)
    peak = peak_flops("cuda" if ON_GPU else "cpu", distributed.dtype_of(config))
    for arm in options.arms:
        learner._config = config.model_copy(update=ARMS[arm].settings)
        with ARMS[arm].change:
            notes = learner.begin(folder, GrpoConfig(steps=99, lr=1e-6), 0)
            about = {"flash_attention": current_flash_attention_impl() or "FA2"} if ON_GPU else {}
            for row in measure_shapes(learner, model, peak, options):
                print(json.dumps({"arm": arm, **row, **about, **({"notes": notes} if notes else {})}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1.5b" if ON_GPU else "135m")
    parser.add_argument("--layers", type=int, help="in place of the size's own")
    parser.add_argument("--model", help="a folder, in place of a size")
    shape_names = ("PROMPTS", "PROMPT_TOKENS", "SAMPLES", "REPLY_TOKENS")
    parser.add_argument("--shape", type=int, nargs=4, metavar=shape_names, action="append", help="may be repeated")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS) if ON_GPU else ["shared", "plain"])
    parser.add_argument("--learner", default="{}", help='its settings, such as {"zero_stage": 2}')
    parser.add_argument("--steps", type=int, default=3 if ON_GPU else 1)
    parser.add_argument("--profile", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
