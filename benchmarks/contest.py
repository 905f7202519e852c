"""Times a training step in RepairGym and in TRL, with the same model, precision, prompts, tokens, KL and device."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

import yaml
from matrices import forward_flops
from memory import run_watched
from transformers import AutoConfig

from repairgym.common.rows import read_rows
from repairgym.envs.config import EnvConfig
from repairgym.envs.prompts.chat import Chat
from repairgym.envs.repair import RepairEnv
from repairgym.tasks.sources import save_tasks
from repairgym.tasks.task import Task

KL, LR = 0.02, 1e-6
# A reply this short never closes its code block. Read after this prefix, each is a patch that the sandbox must run.
ENV = {"reply_format": "whole", "reply_prefix": "```\npass\n```\n"}
PEERS = {"ppo": "trl==1.12.0", "grpo": "trl==1.20.0"}
ROLES = ("rollout", "executor", "scorer", "learner", "weights")


@dataclass(frozen=True)
class Shape:
    prompts: int
    prompt_tokens: int
    samples: int
    reply_tokens: int


def token_counter(model: str):
    """Returns a function that counts the tokens of a task's prompt."""
    env, chat = RepairEnv(EnvConfig(**ENV, max_prompt_tokens=1 << 15)), Chat(model)
    return lambda task: chat.count_tokens(env.messages(task))


class Contest:
    """The trainers take `tasks` in order. They time `steps` steps, after a first that is not timed."""

    def __init__(self, model: str, tasks: Sequence[Task], steps: int, folder: Path) -> None:
        self._model, self._tasks, self._steps, self._folder = model, tasks, steps + 1, folder

    def ours(
        self, kind: str, shape: Shape, overrides: Sequence[str], python: str = sys.executable, seconds: float = 1e6
    ) -> dict:
        folder, steps = Path(tempfile.mkdtemp(dir=self._folder)), self._steps
        *tasks, held_out = self._tasks[: steps * shape.prompts + 1]
        save_tasks(folder / "train.jsonl", tasks)
        save_tasks(folder / "held-out.jsonl", [held_out])
        stage = {"kind": kind, "steps": steps, "batch_tasks": shape.prompts, "group_size": shape.samples, "lr": LR}
        recipe = {
            "model": self._model,
            "tasks": {"train": "train.jsonl", "held_out": "held-out.jsonl"},
            "env": {**ENV, "max_prompt_tokens": 2 * shape.prompt_tokens, "max_reply_tokens": shape.reply_tokens},
            "executor": {"cache_size": 0},
            "cluster": {"dashboard": False},
            "base": {"formats": ["whole"]},
            "stages": [stage | {"kl_coefficient": KL, "rewards": [{"kind": "execution"}, {"kind": "format"}]}],
        }
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        command = [python, "-m", "repairgym.jobs.cli.main", "train", "recipe.yaml", "run_dir=run"]
        gigabytes, _ = run_watched([*command, *overrides], seconds, cwd=folder, env=os.environ | VLLM_CACHE)
        rows = [row.fields for row in read_rows(folder / "run/metrics.jsonl")][1:]
        mean = {name: fmean(row[name] for row in rows) for name in rows[0] if name != "stage"}
        assert mean["reply_tokens"] > 0.99 * shape.reply_tokens
        statuses = [row.fields["verdict"]["status"] for row in read_rows(folder / "run/samples.jsonl")]
        shutil.rmtree(folder)
        config, tokens = AutoConfig.from_pretrained(self._model), mean["learner_tokens"]
        context = 0.75 * shape.prompt_tokens
        outputs = shape.prompts * shape.samples * shape.reply_tokens
        # Sampling and the reference are a pass each, and the policy's gradient three. So is the critic's.
        flops = 5 * forward_flops(config, tokens, outputs, context)
        flops += 3 * forward_flops(config, tokens, 0, context) * (kind == "ppo")
        return {
            "seconds": mean["step_seconds"],
            "gigabytes": gigabytes,
            **{f"{role}_seconds": mean[f"{role}_seconds"] for role in ROLES},
            "flops": flops,
            "reply_tokens": mean["reply_tokens"],
            "prompt_tokens": fmean(map(token_counter(self._model), tasks)),
            "share_run_in_sandbox": fmean(status != "patch_error" for status in statuses),
        }

    def trl(self, kind: str, shape: Shape, settings: dict, python: str = sys.executable, seconds: float = 1e6) -> dict:
        """`settings` are those that `trl_steps.py` reads: `micro_batch`, `vllm`, and on a GPU `liger`."""
        folder, env = Path(tempfile.mkdtemp(dir=self._folder)), RepairEnv(EnvConfig(**ENV, max_prompt_tokens=1 << 15))
        installed = self._folder / f"trl-{kind}"
        if not installed.exists() and not (kind == "grpo" and find_spec("trl")):
            uv = Path(sys.executable).with_name("uv")
            install = [uv, "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", installed]
            subprocess.run([*install, PEERS[kind]], check=True, timeout=120)
        messages = [env.messages(task) for task in self._tasks[: self._steps * shape.prompts]]
        job = {**asdict(shape), "kind": kind, "steps": self._steps, "kl": KL, "lr": LR, "messages": messages}
        (folder / "job.json").write_text(json.dumps(job | {"model": self._model, "folder": str(folder)} | settings))
        command = [python, Path(__file__).with_name("trl_steps.py"), folder / "job.json"]
        paths = os.pathsep.join(filter(None, [str(installed), os.environ.get("PYTHONPATH")]))
        gigabytes, _ = run_watched(command, seconds, env=os.environ | PEER_VARIABLES | {"PYTHONPATH": paths})
        result = json.loads((folder / "result.json").read_text())
        return {"seconds": fmean(result.pop("step_seconds")[1:]), "gigabytes": gigabytes, **result}


VLLM_CACHE = {"VLLM_CPU_KVCACHE_SPACE": "1"}
PEER_VARIABLES = VLLM_CACHE | {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),  # These two are what our own actors set.
    "MALLOC_TRIM_THRESHOLD_": str(512 << 20),
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
