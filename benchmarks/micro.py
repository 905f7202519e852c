"""PPO on the micro suite against its SFT start, SFT continued for as long as PPO took, and GRPO."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from arms import steps_in

from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.recipes.stages import GrpoStage


def train(run_dir: Path, seed: int, *overrides: str) -> dict[str, dict]:
    command = [sys.executable, "-m", "repairgym.jobs.cli.main", "train", "ppo-micro"]
    subprocess.run([*command, f"run_dir={run_dir}", f"seed={seed}", *overrides], check=True, stdout=sys.stderr)
    return {stage["name"]: stage for stage in json.loads((run_dir / "summary.json").read_text())["stages"]}


def compare(run_dir: Path, seed: int, with_grpo: bool) -> dict[str, float]:
    began = time.monotonic()
    train(run_dir, seed)
    seconds = time.monotonic() - began
    sft, ppo = (stage.model_dump(mode="json") for stage in load_recipe("ppo-micro").stages)
    longer = sft | {"name": "sft-longer", "start_from": "sft", "steps": steps_in(run_dir, "sft", as_long_as="ppo")}
    grpo = {key: ppo[key] for key in GrpoStage.recipe_keys() if key in ppo} | {"kind": "grpo", "start_from": "sft"}
    arms = [sft, ppo, longer, *([grpo] if with_grpo else [])]
    stages = train(run_dir, seed, f"stages={json.dumps(arms)}")
    del stages["base"]
    return {
        "seed": seed,
        **{name: stage["pass_at_1"] for name, stage in stages.items()},
        "sft_well_formed": stages["sft"]["well_formed"],
        "recipe_seconds": round(seconds),
        **{f"{name}_seconds": round(stage["train_seconds"]) for name, stage in stages.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/bench-micro"), help="a new folder for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--grpo", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for seed in options.seeds:
        print(json.dumps(compare(options.out / f"seed-{seed}", seed, options.grpo)), flush=True)
