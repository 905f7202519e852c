"""One training step, in RepairGym and in TRL. All have the same model, precision, prompts, tokens, KL and cores."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import yaml
from huggingface_hub import snapshot_download
from matrices import forward_flops, peak_flops
from memory import run_watched
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.envs.repair import RepairEnv
from repairgym.tasks.rows import read_rows
from repairgym.tasks.sources import load_tasks, save_tasks

MODEL, PROMPT_TOKENS, KL, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 0.02, 1e-6
# A reply this short never closes its code block. Read after this prefix, each is a patch that the sandbox must run.
ENV = {"reply_format": "whole", "reply_prefix": "```\npass\n```\n"}
PEERS = {"ppo": "trl==1.12.0", "grpo": "trl"}
ROLES = ("rollout", "executor", "scorer", "learner", "weights")


@dataclass(frozen=True)
class Shape:
    prompts: int
    samples: int
    reply_tokens: int
    kinds: tuple[str, ...]


SHAPES = {
    "usual": Shape(2, 8, 32, ("ppo", "grpo")),
    "one-sample": Shape(4, 1, 32, ("ppo",)),
    "long-replies": Shape(1, 2, 256, ("grpo",)),
}


def endless_model(folder: Path) -> str:
    """The model, with an end token that it never writes, so that every reply has the same length for everyone."""
    shutil.copytree(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]), folder)
    (folder / "special_tokens_map.json").unlink()
    tokenizer = AutoTokenizer.from_pretrained(folder, eos_token="<empty_output>", pad_token="<jupyter_script>")
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    for part in (tokenizer, GenerationConfig(**ids), AutoConfig.from_pretrained(folder, dtype="float32", **ids)):
        part.save_pretrained(folder)
    return str(folder)


class Contest:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._folder, self._model = options, folder, endless_model(folder / "model")
        self._env, chat = RepairEnv(EnvConfig(**ENV)), Chat(self._model)
        tasks = load_tasks(options.tasks)
        self._lengths = {task.id: len(chat.prompt_ids(self._env.messages(task))) for task in tasks}
        self._tasks = sorted(tasks, key=lambda task: abs(self._lengths[task.id] - PROMPT_TOKENS))
        self.peak = peak_flops()

    def ours(self, kind: str, shape: Shape) -> dict:
        folder, steps = Path(tempfile.mkdtemp(dir=self._folder)), self._options.steps + 1
        *tasks, held_out = self._tasks[: steps * shape.prompts + 1]
        save_tasks(folder / "train.jsonl", tasks)
        save_tasks(folder / "held-out.jsonl", [held_out])
        stage = {"kind": kind, "steps": steps, "batch_tasks": shape.prompts, "group_size": shape.samples, "lr": LR}
        recipe = {
            "model": self._model,
            "tasks": {"train": "train.jsonl", "held_out": "held-out.jsonl"},
            "env": {**ENV, "max_prompt_tokens": 512, "max_reply_tokens": shape.reply_tokens},
            "executor": {"cache_size": 0},
            "cluster": {"dashboard": False},
            "base": {"formats": ["whole"]},
            "rollout": {"backend": "transformers"},
            "stages": [stage | {"kl_coefficient": KL, "rewards": [{"kind": "execution"}, {"kind": "format"}]}],
        }
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        command = [sys.executable, "-m", "repairgym.jobs.cli.main", "train", "recipe.yaml", "run_dir=run"]
        gigabytes, _ = run_watched([*command, *self._options.set], cwd=folder)
        rows = [row.fields for row in read_rows(folder / "run/metrics.jsonl")][1:]
        mean = {name: fmean(row[name] for row in rows) for name in rows[0] if name != "stage"}
        assert mean["reply_tokens"] == shape.reply_tokens
        statuses = [row.fields["verdict"]["status"] for row in read_rows(folder / "run/samples.jsonl")]
        shutil.rmtree(folder)
        config, tokens, context = AutoConfig.from_pretrained(self._model), mean["learner_tokens"], PROMPT_TOKENS * 0.75
        outputs = shape.prompts * shape.samples * shape.reply_tokens
        # Sampling and the reference are a pass each, and the policy's gradient three. So is the critic's.
        flops = 5 * forward_flops(config, tokens, outputs, context)
        flops += 3 * forward_flops(config, tokens, 0, context) * (kind == "ppo")
        return {
            "seconds": mean["step_seconds"],
            "gigabytes": gigabytes,
            **{f"{role}_seconds": mean[f"{role}_seconds"] for role in ROLES},
            "share_of_peak": flops / mean["step_seconds"] / self.peak,
            "prompt_tokens": fmean(self._lengths[task.id] for task in tasks),
            "share_run_in_sandbox": fmean(status != "patch_error" for status in statuses),
        }

    def trl(self, kind: str, shape: Shape, vllm_python: str | None = None) -> dict:
        folder, steps = Path(tempfile.mkdtemp(dir=self._folder)), self._options.steps + 1
        if not (installed := self._folder / f"trl-{kind}").exists():
            uv = Path(sys.executable).with_name("uv")
            install = [uv, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", installed]
            subprocess.run([*install, PEERS[kind]], check=True)
        messages = [self._env.messages(task) for task in self._tasks[: steps * shape.prompts]]
        job = {**asdict(shape), "kind": kind, "steps": steps, "kl": KL, "lr": LR, "messages": messages}
        job |= {"model": self._model, "folder": str(folder), "vllm": vllm_python is not None}
        (folder / "job.json").write_text(json.dumps(job | {"micro_batch": self._options.trl_micro_batch}))
        command = [vllm_python or sys.executable, Path(__file__).with_name("trl_steps.py"), folder / "job.json"]
        gigabytes, _ = run_watched(command, env=os.environ | PEER_VARIABLES | {"PYTHONPATH": str(installed)})
        result = json.loads((folder / "result.json").read_text())
        return {"seconds": fmean(result.pop("step_seconds")[1:]), "gigabytes": gigabytes, **result}


PEER_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),  # These two are what our own actors set.
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def show(shape: str, kind: str, trainer: str, figures: dict) -> dict:
    rounded = {name: round(value, 2) if isinstance(value, float) else value for name, value in figures.items()}
    print(json.dumps({"shape": shape, "kind": kind, "trainer": trainer, **rounded}), flush=True)
    return figures


def main(options: argparse.Namespace, folder: Path) -> None:
    contest, ratios = Contest(options, folder), {}
    print(json.dumps({"peak_gflops": round(contest.peak / 1e9), "cores": len(os.sched_getaffinity(0))}), flush=True)
    for name in options.shapes:
        shape, prefix = SHAPES[name], "" if name == "usual" else f"{name.replace('-', '_')}_"
        for kind in shape.kinds:
            ours = show(name, kind, "repairgym", contest.ours(kind, shape))
            peers = {kind: show(name, kind, "trl", contest.trl(kind, shape))}
            if options.vllm_python and (name, kind) == ("usual", "grpo"):
                peers["grpo_vllm"] = show(name, kind, "trl with vllm", contest.trl(kind, shape, options.vllm_python))
            for peer, theirs in peers.items():
                ratios[f"{prefix}{peer}_speedup"] = round(theirs["seconds"] / ours["seconds"], 2)
                ratios[f"{prefix}{peer}_memory_ratio"] = round(ours["gigabytes"] / theirs["gigabytes"], 2)
    print(json.dumps(ratios))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", help=f"those whose prompts are nearest {PROMPT_TOKENS} tokens are used")
    parser.add_argument("--steps", type=int, default=1, help="timed steps, after one that is not")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--trl-micro-batch", type=int, default=2, help="samples in each of TRL's backward passes")
    parser.add_argument("--vllm-python", help="a Python with vLLM, to measure TRL's GRPO with that too")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to our recipe")
    return parser.parse_args()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="repairgym-bench-") as scratch:
        main(parse_options(), Path(scratch))
