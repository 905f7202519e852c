"""How the learner grows with ten times the prompt, and the driver with ten times the batch and the tasks."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from memory import run_watched

from repairgym.common.rows import read_rows


def learner(prompt_tokens: int) -> dict[str, float]:
    """SmolLM2-135M's shape, with 4 of its 30 layers."""
    options = ["--layers", "4", "--arms", "shared", "--shape", "1", str(prompt_tokens), "8", "32"]
    command = [sys.executable, str(Path(__file__).with_name("learner.py")), *options]
    figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    work = {"tokens": prompt_tokens + 8 * 31, "teraflops_needed": figures["teraflops_needed"]}
    return {**work, "seconds": figures["seconds"], "gigabytes": figures["gigabytes"]}


def driver(times: int) -> dict[str, float]:
    """ppo-micro's batch and tasks, with a model so small that the other roles do not take long."""
    stage = {"kind": "grpo", "steps": 4, "batch_tasks": 48 * times, "group_size": 8}
    settings = [f"tasks={{train: 'builtin:micro:{5000 * times}', held_out: 50}}", f"stages={json.dumps([stage])}"]
    settings += ["scratch={width: 32, layers: 1, heads: 2}", "env.max_reply_tokens=16"]
    with tempfile.TemporaryDirectory() as folder:
        command, began = [sys.executable, "-m", "repairgym.jobs.cli.main", "train", "ppo-micro"], time.monotonic()
        _, gigabytes = run_watched([*command, f"run_dir={folder}", *settings])
        seconds, rows = time.monotonic() - began, [row.fields for row in read_rows(Path(folder, "metrics.jsonl"))]
    return {
        "tasks": 5000 * times,
        "samples_a_step": 384 * times,
        **{name: round(fmean(row[name] for row in rows[1:]), 2) for name in ("driver_seconds", "step_seconds")},
        "seconds_outside_steps": round(seconds - sum(row["step_seconds"] for row in rows)),
        "gigabytes": round(gigabytes, 2),
    }


if __name__ == "__main__":
    for measure, sizes in [(learner, (1000, 10_000)), (driver, (1, 10))]:
        small, large = map(measure, sizes)
        ratios = {name: round(large[name] / small[name], 1) for name in small}
        print(json.dumps({"role": measure.__name__, "usual": small, "tenfold": large, "ratios": ratios}), flush=True)
