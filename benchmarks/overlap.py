"""PPO with slow tests, in step and overlapped. The tests sleep, and so stand in for executors on other nodes.

It first runs ppo-micro, unless that is in the folder, for the SFT model and for how long a test must sleep.
Sampler and learner first share the cores, then have half each. A speed-up is over the faster of the two arms in step.
"""

import argparse
import json
import os
from pathlib import Path
from statistics import fmean

from arms import repairgym, train_stages

from repairgym.cluster.plan import SHARED_CPUS
from repairgym.common.rows import read_rows
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.tasks.sources import load_tasks, save_tasks

SLOTS, SLOW_EVERY = 64, 4
TIMES = ("rollout_seconds", "executor_seconds", "learner_seconds", "weights_seconds", "step_seconds")


def mean_seconds(run: Path, stage: str, steps: int) -> dict[str, float]:
    rows = [row.fields for row in read_rows(run / "metrics.jsonl") if row.fields["stage"] == stage][:steps]
    return {key: fmean(row[key] for row in rows) for key in TIMES}


def write_slow_tasks(micro: Path, sleep: float, out: Path) -> None:
    """A step waits for its slowest test. Were every task slow, watching the sleepers would itself take a core."""
    tasks = load_tasks(micro / "tasks.jsonl")
    for number in range(0, len(tasks), SLOW_EVERY):
        task = tasks[number]
        tests = task.tests.model_copy(update={"cases": (f"import time; time.sleep({sleep:.3f})", *task.tests.cases)})
        limits = task.limits.model_copy(update={"cpu_seconds": 1 + sleep})
        tasks[number] = task.model_copy(update={"tests": tests, "limits": limits})
    save_tasks(out, tasks)


def main(micro: Path, out: Path, steps: int, staleness: list[int]) -> None:
    repairgym("train", "ppo-micro", f"run_dir={micro}")
    ppo = load_recipe("ppo-micro").stages[-1].model_dump(mode="json") | {"steps": steps, "start_from": "base"}
    sleep = mean_seconds(micro, "ppo", steps)["step_seconds"]
    write_slow_tasks(micro, sleep, slow := out / "slow.jsonl")
    arms = {f"staleness-{lead}": lead for lead in [0, *staleness]}
    settings = ["scratch=null", f"model={micro / 'stages/sft/model'}", f"executor.slots={SLOTS}"]
    settings += [f"tasks.train={slow}", f"tasks.held_out={micro / 'eval/tasks.jsonl'}"]
    stages = [ppo | {"name": name, "max_staleness": lead} for name, lead in arms.items()]
    half = len(os.sched_getaffinity(0)) / 2 - SHARED_CPUS  # Executor and scorer reserve that much each.
    layouts = {"shared": [], "divided": [f"rollout.cpus={half}", f"learner.cpus={half}"]}
    rows = []
    for layout, cores in layouts.items():
        rates, _ = train_stages("ppo-micro", stages, out / layout, 0, settings + cores)
        for name, lead in arms.items():
            seconds = mean_seconds(out / layout, name, steps)
            passing = {"sft_pass_at_1": rates["base"], "pass_at_1": rates[name]}
            rows.append({"cores": layout, "max_staleness": lead, "sleep_seconds": sleep, **seconds, **passing})
    in_step = min(row["step_seconds"] for row in rows if row["max_staleness"] == 0)
    for row in rows:
        row["speedup"] = in_step / row["step_seconds"]
        print(json.dumps({key: round(value, 2) if isinstance(value, float) else value for key, value in row.items()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro", type=Path, default=Path("runs/ppo-micro"), help="the folder of ppo-micro's run")
    parser.add_argument("--out", type=Path, default=Path("runs/bench-overlap"), help="a new folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 2])
    main(**vars(parser.parse_args()))
