"""Compares the learner's memory estimate with a trace of its real step, at real size, on torch's meta device.

It needs no GPU and downloads nothing. It also fails on a tensor that is on the wrong device. Where Liger is installed,
as in vLLM's environment, the step uses its layers.
"""

import argparse
import contextlib
import json
import math
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

import meta_gpu
from published_models import DIMENSIONS, save_configurations
from traced_step import group, trace_step

from repairgym.actors import Experience
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources.auto import gpus_wanted, resolve
from repairgym.jobs.resources.learner_memory import Rank
from repairgym.jobs.resources.machine import GIB, Machine
from repairgym.jobs.resources.workload import Episodes, training_loads

TOLERANCE = 0.15
_SMALL, _LARGE = "model=Qwen/Qwen2.5-Coder-1.5B-Instruct", "model=Qwen/Qwen2.5-Coder-32B-Instruct"
_SINGLE_TURN = ["env={max_prompt_tokens: 4096, max_reply_tokens: 512}", "context_tokens=null"]
_GRPO, _PPO = (f"stages=[{{kind: {kind}, steps: 2, batch_tasks: 64}}]" for kind in ("grpo", "ppo"))
_LORA = "lora: {rank: 32}, gradient_checkpointing: true"
CASES = {
    "1.5b-full": ["agent-8gpu", _SMALL, *_SINGLE_TURN, _GRPO, "learner={micro_batch_tokens: 8192}"],
    "8b-128k": ["agent-8gpu", f"learner={{{_LORA}, ranks: 8, zero_stage: 2, sequence_parallel: 8}}"],
    "8b-128k-frugal": [
        "agent-8gpu",
        f"learner={{{_LORA}, ranks: 4, zero_stage: 3, sequence_parallel: 2, mlp_tile_tokens: 8192}}",
        "learner.offload_activations=true",
    ],
    "30b-64k": ["agent-16gpu", f"learner={{{_LORA}, ranks: 8, expert_parallel: 8, sequence_parallel: 4}}"],
    "30b-64k-full": [
        "agent-16gpu",
        "learner={gradient_checkpointing: true, ranks: 16, zero_stage: 3, gather_ranks: 8, sequence_parallel: 8}",
    ],
    "32b-ppo": ["agent-8gpu", _LARGE, *_SINGLE_TURN, _PPO, f"learner={{{_LORA}, ranks: 16, zero_stage: 3}}"],
    "mixtral-32k": [
        "agent-16gpu",
        "model=mistralai/Mixtral-8x7B-Instruct-v0.1",
        "env.max_prompt_tokens=30720",
        f"learner={{{_LORA}, ranks: 4, expert_parallel: 4, sequence_parallel: 2, mlp_tile_tokens: 4096}}",
    ],
    "6.7b-full": [
        "agent-8gpu",
        "model=deepseek-ai/deepseek-coder-6.7b-instruct",
        *_SINGLE_TURN,
        _GRPO,
        "learner={ranks: 8, zero_stage: 2, gradient_checkpointing: true, micro_batch_tokens: 16384}",
    ],
}
"""Each is a recipe and its overrides."""
PLANNED = ("agent-8gpu", "agent-16gpu", "boostapr-8gpu")
"""These are traced as `gpus: auto` lays them out."""


def planned(recipe: Recipe) -> Recipe:
    """The recipe as `--dry-run` plans it. Without Liger, that is for the model's own layers."""
    if not meta_gpu.skip_triton_kernels():
        recipe = recipe.with_settings({"learner.fused_kernels": False})
    if recipe.learner.gpus:
        return recipe
    return resolve(recipe, Machine().with_at_least(gpus_wanted(recipe, Machine()) or 1, recipe.cluster.gpu_memory_gib))


def largest_micro_batches(episodes: Episodes, tokens: int) -> list[Experience]:
    """Groups that fill two micro-batches of this size, with episodes that are as long as they can then be."""
    size = min(episodes.group_size, math.ceil((tokens - episodes.shared) / episodes.own))
    count = math.ceil(tokens / episodes.tokens(size))
    scale = tokens / (count * episodes.tokens(size))
    prompt = max(int(scale * episodes.shared), 1)
    own = int(scale * episodes.length) - prompt
    return [
        group(number, size, prompt, own, min(int(scale * episodes.most_sampled), own)) for number in range(2 * count)
    ]


def compare(recipe: Recipe, show_places: bool) -> dict[str, float]:
    """Traces a step of the recipe's last RL stage. A process can do this only once."""
    config, stage = recipe.learner, recipe.rl_stages[-1]
    load = training_loads(recipe)[stage.label]
    groups = largest_micro_batches(load.episodes, load.micro_batch_tokens(config))
    objective = stage.objective_for(1).model_copy(update={"max_logprob_gap": math.inf})
    meta_gpu.start_rank(config.ranks)
    trace = trace_step(recipe.model, config, objective, groups)
    blocks, activations = trace.at_peak(), trace.at_peak(of_activations=True)
    if show_places:
        _show("At the peak", blocks)
        _show("At the activations' peak", activations)
    parts = Rank(load, config).footprint().parts
    figures = {
        "traced": sum(block.size for block in blocks),
        "estimated": sum(size for part, size in parts.items() if part not in ("CUDA", "margin")),  # No tensors.
        "traced_activations": sum(block.size for block in activations),
        "estimated_activations": parts["activations"],
    }
    errors = {f"error{of}": figures[f"estimated{of}"] / figures[f"traced{of}"] - 1 for of in ("", "_activations")}
    rounded = {key: round(size / GIB, 2) for key, size in figures.items()}
    return {"liger": config.fused_kernels, **rounded, **{key: round(error, 3) for key, error in errors.items()}}


def _show(title: str, blocks: list[meta_gpu.Block]) -> None:
    sizes = Counter()
    for block in blocks:
        sizes[block.place] += block.size
    print(f"{title}:", *(f"{size / GIB:8.2f} GiB  {place}" for place, size in sizes.most_common(12)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", help=f"one of {', '.join(CASES)}, or a recipe; by default every case")
    parser.add_argument("overrides", nargs="*", help="more settings, such as learner.ranks=4")
    parser.add_argument("--places", action="store_true", help="list the lines of code that hold the most memory")
    options = parser.parse_args()
    if options.case is None:
        runs = [subprocess.run([sys.executable, *sys.argv, case], check=False) for case in [*CASES, *PLANNED]]
        sys.exit(any(run.returncode for run in runs))
    name, *overrides = [*CASES[options.case], "learner.gpus=1"] if options.case in CASES else [options.case]
    recipe = load_recipe(name, [*overrides, *options.overrides])
    with tempfile.TemporaryDirectory() as models, contextlib.chdir(models if recipe.model in DIMENSIONS else "."):
        save_configurations(Path(models))
        figures = compare(planned(recipe), options.places)
    print(json.dumps({"case": options.case, **figures}), flush=True)
    sys.exit(max(abs(figures["error"]), abs(figures["error_activations"])) > TOLERANCE)


if __name__ == "__main__":
    main()
