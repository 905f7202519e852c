"""One training step on the CPU, in RepairGym and in TRL, with a real model and real tasks."""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

from contest import Contest, Shape, token_counter
from huggingface_hub import snapshot_download
from matrices import peak_flops
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from repairgym.tasks.sources import load_tasks

MODEL, PROMPT_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 256
SHAPES = {
    "usual": (Shape(2, PROMPT_TOKENS, 8, 32), ("ppo", "grpo")),
    "one-sample": (Shape(4, PROMPT_TOKENS, 1, 32), ("ppo",)),
    "long-replies": (Shape(1, PROMPT_TOKENS, 2, 256), ("grpo",)),
}


def endless_model(folder: Path) -> str:
    """The model, with an end token that it never writes, so that every reply has the same length for everyone."""
    shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]), folder)
    (folder / "special_tokens_map.json").unlink()
    tokenizer = AutoTokenizer.from_pretrained(folder, eos_token="<empty_output>", pad_token="<jupyter_script>")
    # RepairGym also stops at the token with which the template closes a reply.
    closing = "(eos_token if message['role'] == 'assistant' else '<|im_end|>')"
    tokenizer.chat_template = tokenizer.chat_template.replace("+ '<|im_end|>' +", f"+ {closing} +")
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    for part in (tokenizer, GenerationConfig(**ids), AutoConfig.from_pretrained(folder, dtype="float32", **ids)):
        part.save_pretrained(folder)
    return str(folder)


def show(shape: str, kind: str, trainer: str, figures: dict) -> None:
    rounded = {name: round(value, 2) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps({"shape": shape, "kind": kind, "trainer": trainer, **rounded}), flush=True)


def main(options: argparse.Namespace, folder: Path) -> None:
    count_tokens = token_counter(model := endless_model(folder / "model"))
    tasks = sorted(load_tasks(options.tasks), key=lambda task: abs(count_tokens(task) - PROMPT_TOKENS))
    contest, peak, ratios = Contest(model, tasks, options.steps, folder), peak_flops(), {}
    print(json.dumps({"peak_gflops": round(peak / 1e9), "cores": len(os.sched_getaffinity(0))}), flush=True)

    def compare(name: str, kind: str, backend: str, **python: str) -> None:
        shape, with_vllm = SHAPES[name][0], backend == "vllm"
        ours = contest.ours(kind, shape, [f"rollout.backend={backend}", *options.set], **python)
        ours["share_of_peak"] = ours.pop("flops") / ours["seconds"] / peak
        show(name, kind, "repairgym" + " with vllm" * with_vllm, ours)
        theirs = contest.trl(kind, shape, {"micro_batch": options.trl_micro_batch, "vllm": with_vllm}, **python)
        show(name, kind, "trl" + " with vllm" * with_vllm, theirs)
        label = ("" if name == "usual" else f"{name.replace('-', '_')}_") + kind + "_vllm" * with_vllm
        ratios[f"{label}_speedup"] = round(theirs["seconds"] / ours["seconds"], 2)
        ratios[f"{label}_memory_ratio"] = round(ours["gigabytes"] / theirs["gigabytes"], 2)

    for name in options.shapes:
        for kind in SHAPES[name][1]:
            compare(name, kind, "transformers")
    if options.vllm_python:
        compare("usual", "grpo", "vllm", python=os.path.abspath(options.vllm_python))
    print(json.dumps(ratios))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", help=f"those whose prompts are nearest {PROMPT_TOKENS} tokens are used")
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one that is not")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--trl-micro-batch", type=int, default=2, help="samples in each of TRL's backward passes")
    parser.add_argument("--vllm-python", help="a Python with vLLM, to compare GRPO with that on both sides too")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to our recipe")
    return parser.parse_args()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="repairgym-bench-") as scratch:
        main(parse_options(), Path(scratch))
