"""The learner alone, on random weights and tokens: shared prompts against plain rows. It takes a GPU if there is one.

It needs neither Ray nor a download. On a CPU, peak memory is the process's, so it is only right for the first arm.
"""

import argparse
import json
import random
import resource
import tempfile
import time
from collections import Counter

import psutil
import torch
from matrices import forward_flops, peak_flops
from transformers import AutoConfig, AutoModelForCausalLM

from repairgym.actors.experience import Experience, Sample
from repairgym.actors.learner import distributed
from repairgym.actors.learner.config import GrpoConfig, LearnerConfig
from repairgym.actors.learner.learner import Learner

ON_GPU = torch.cuda.is_available()
_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SIZES = {"135m": ("llama", 30, (49152, 576, 1536, 9, 3)), "1.5b": ("qwen2", 28, (151936, 1536, 8960, 12, 2))}


def random_groups(num_prompts: int, prompt_tokens: int, num_samples: int, reply_tokens: int) -> list[Experience]:
    rng = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(49152), k=count))

    def group() -> Experience:
        samples = tuple(Sample(tokens(reply_tokens), (-11.0,) * reply_tokens, "length", -1) for _ in range(num_samples))
        return Experience(tokens(prompt_tokens), samples, tuple((rng.random(),) * reply_tokens for _ in samples))

    return [group() for _ in range(num_prompts)]


def profile(learner: Learner, groups: list[Experience]) -> dict[str, float]:
    """Each kind of operation's share of a step."""
    with torch.profiler.profile() as profiler:
        learner.step(*groups)
    kinds, times = {"attention": "attention", "aten::mm": "matrix_products", "addmm": "matrix_products"}, Counter()
    for event in profiler.key_averages():
        kind = next((kind for word, kind in (kinds | {"adam": "optimizer"}).items() if word in event.key), "other")
        if event.device_type == torch.autograd.DeviceType.CPU:
            times[kind] += event.self_device_time_total if ON_GPU else event.self_cpu_time_total
    return {kind: round(own / times.total(), 2) for kind, own in times.most_common()}


def measure(learner: Learner, groups: list[Experience], steps: int) -> tuple[float, float]:
    """A step's seconds, and the gigabytes that it needs beyond weights and optimizer."""
    learner.step(*(groups if steps > 1 else random_groups(1, 8, 2, 8)))
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    resting, began = torch.cuda.memory_allocated() if ON_GPU else psutil.Process().memory_info().rss, time.monotonic()
    for _ in range(steps):
        learner.step(*groups)
    if ON_GPU:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() if ON_GPU else 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (time.monotonic() - began) / steps, (peak - resting) / 1e9


def main(options: argparse.Namespace, folder: str) -> None:
    kind, layers, sizes = SIZES[options.size]
    sizes = dict(zip(_KEYS, sizes, strict=True)) | {"num_hidden_layers": options.layers or layers}
    model = AutoConfig.for_model(kind, **sizes, tie_word_embeddings=True, max_position_embeddings=1 << 17)
    AutoModelForCausalLM.from_config(model, dtype=torch.bfloat16).save_pretrained(folder)
    config = LearnerConfig(gpus=int(ON_GPU), **json.loads(options.learner))
    listener = distributed.listen("127.0.0.1")
    learner = Learner(config, 0, distributed.Rendezvous(*listener.getsockname()), listener)
    peak = peak_flops("cuda" if ON_GPU else "cpu", distributed.dtype_of(config))
    shape = prompts, prompt_tokens, samples, reply_tokens = options.shape
    groups, outputs = random_groups(*shape), prompts * samples * reply_tokens
    # The reference's pass, and three for the policy's gradient, with each prompt once.
    flops = 4 * forward_flops(model, prompts * prompt_tokens, 0, prompt_tokens / 2)
    flops += 4 * forward_flops(model, outputs, outputs, prompt_tokens + reply_tokens / 2)
    for arm in options.arms:
        learner._config = config.model_copy(update={"share_prefixes": arm == "shared"})
        learner.begin(folder, GrpoConfig(steps=99, lr=1e-6), 0)
        seconds, gigabytes = measure(learner, groups, options.steps)
        figures = {"seconds": seconds, "gigabytes": gigabytes, "teraflops_needed": flops / 1e12}
        figures |= {"sample_tokens_a_second": (prompts * samples * prompt_tokens + outputs) / seconds}
        figures = {
            name: round(value, 2) for name, value in {**figures, "share_of_peak": flops / seconds / peak}.items()
        }
        print(json.dumps({"arm": arm, **figures, **({"profile": profile(learner, groups)} if options.profile else {})}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="1.5b" if ON_GPU else "135m")
    parser.add_argument("--layers", type=int, help="in place of the size's own")
    shape_names, usual = ("PROMPTS", "PROMPT_TOKENS", "SAMPLES", "REPLY_TOKENS"), [2, 256, 8, 32]
    parser.add_argument(
        "--shape", type=int, nargs=4, metavar=shape_names, default=[8, 2048, 8, 256] if ON_GPU else usual
    )
    parser.add_argument("--arms", nargs="+", choices=["shared", "plain"], default=["shared", "plain"])
    parser.add_argument("--learner", default="{}", help='its settings, such as {"zero_stage": 2}')
    parser.add_argument("--steps", type=int, default=3 if ON_GPU else 1)
    parser.add_argument("--profile", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
