"""PPO with slow tests, in step and overlapped. The tests sleep, and so stand in for executors on other nodes.

It first runs ppo-micro, unless that is in the folder, for the SFT model and for how long a test must sleep.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from arms import repairgym, train_stages

from repairgym.jobs.recipe_files import load_recipe
from repairgym.tasks.rows import read_rows
from repairgym.tasks.sources import load_tasks, save_tasks

SLOTS = 32
ROLES = ("rollout", "executor", "learner", "weights", "step")


def rows_of(file: Path, stage: str, steps: int) -> list[dict]:
    return [row.fields for row in read_rows(file) if row.fields["stage"] == stage and row.fields["step"] <= steps]


def mean_seconds(run: Path, stage: str, steps: int) -> dict[str, float]:
    rows = rows_of(run / "metrics.jsonl", stage, steps)
    return {role: fmean(row[f"{role}_seconds"] for row in rows) for role in ROLES}


def write_slow_tasks(micro: Path, steps: int, batch_tasks: int, out: Path) -> float:
    """A step's tests then take about as long as its sampling and learning. Equal repairs run once."""
    seconds, samples = mean_seconds(micro, "ppo", steps), rows_of(micro / "samples.jsonl", "ppo", steps)
    groups, repairs = ({(row["step"], row["task_id"], row.get(key)) for row in samples} for key in ("", "completion"))
    sleep = (seconds["rollout"] + seconds["learner"]) * SLOTS / (batch_tasks * len(repairs) / len(groups))
    tasks = []
    for task in load_tasks(micro / "tasks.jsonl"):
        cases = (f"import time; time.sleep({sleep:.3f})", *task.tests.cases)
        limits = task.limits.model_copy(update={"cpu_seconds": 1 + sleep})
        tasks.append(
            task.model_copy(update={"tests": task.tests.model_copy(update={"cases": cases}), "limits": limits})
        )
    save_tasks(out, tasks)
    return sleep


def main(micro: Path, out: Path, steps: int, staleness: list[int]) -> None:
    repairgym("train", "ppo-micro", f"run_dir={micro}")
    ppo = load_recipe("ppo-micro").stages[-1].model_dump(mode="json") | {"steps": steps, "start_from": "base"}
    sleep = write_slow_tasks(micro, steps, ppo["batch_tasks"], slow := out / "slow.jsonl")
    arms = {f"staleness-{lead}": lead for lead in [0, *staleness]}
    settings = ["scratch=null", f"model={micro / 'stages/sft/model'}", f"executor.slots={SLOTS}"]
    settings += [f"tasks.train={slow}", f"tasks.held_out={micro / 'eval/tasks.jsonl'}"]
    stages = [ppo | {"name": name, "max_staleness": lead} for name, lead in arms.items()]
    rates, _ = train_stages("ppo-micro", stages, out / "run", 0, settings)
    seconds = {name: mean_seconds(out / "run", name, steps) for name in arms}
    print(json.dumps({"sleep_seconds": round(sleep, 2), "sft_pass_at_1": round(rates["base"], 1)}))
    for name, own in seconds.items():
        figures = {f"{role}_seconds": round(value, 2) for role, value in own.items()}
        speedup = round(seconds["staleness-0"]["step"] / own["step"], 2)
        print(json.dumps({"arm": name, **figures, "pass_at_1": round(rates[name], 1), "speedup": speedup}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro", type=Path, default=Path("runs/ppo-micro"), help="the folder of ppo-micro's run")
    parser.add_argument("--out", type=Path, default=Path("runs/bench-overlap"), help="a new folder")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--staleness", type=int, nargs="+", default=[1, 2])
    main(**vars(parser.parse_args()))
