"""What the comparisons of methods share: each seed's arms are the stages of one run."""

import argparse
import json
import math
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median, stdev

from repairgym.common import read_rows


def parse_options(description: str, out: str, **flags: str) -> argparse.Namespace:
    """`flags` are the names of further options that take no value, each with its help."""
    parser = argparse.ArgumentParser(description=description)
    for name, text in flags.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    parser.add_argument("--out", type=Path, default=Path(out), help="a folder for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to the recipe")
    return parser.parse_args()


def repairgym(*arguments: object) -> None:
    command = [sys.executable, "-m", "repairgym.jobs.cli.main", *map(str, arguments)]
    if status := subprocess.run(command, stdout=sys.stderr).returncode:
        sys.exit(status)


def train_stages(
    recipe: str, stages: list[dict], run_dir: Path, seed: int, overrides: list[str]
) -> tuple[dict[str, float], dict]:
    """Each policy's pass@1 in percent, and the whole summary."""
    repairgym("train", recipe, *overrides, f"run_dir={run_dir}", f"seed={seed}", f"stages={json.dumps(stages)}")
    summary = json.loads((run_dir / "summary.json").read_text())
    return {stage["name"]: 100 * stage["pass_at_1"] for stage in summary["stages"]}, summary


def steps_in(run_dir: Path, stage: str, as_long_as: str) -> int:
    """How many steps of a stage fit in the time that another trained for.

    It takes the median step, so that a busy moment does not cost the stage any steps.
    """
    rows = [row.fields for row in read_rows(run_dir / "metrics.jsonl")]
    seconds = json.loads((run_dir / "stages" / as_long_as / "result.json").read_text())["train_seconds"]
    return math.ceil(seconds / median(row["step_seconds"] for row in rows if row["stage"] == stage))


def print_table(titles: dict[str, str], seeds: list[int], results: list[dict[str, float]]) -> None:
    """In Markdown, with standard deviations over the seeds."""

    def spread(values: list[float], sign: str = "") -> str:
        return f"{fmean(values):{sign}.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")

    print("| Arm |", *(f"Seed {seed} |" for seed in seeds), "Mean | Gain over SFT |")
    print("|---" * (len(seeds) + 3) + "|")
    for name, title in titles.items():
        rates = [result[name] for result in results]
        gain = "" if name == "sft" else spread([result[name] - result["sft"] for result in results], "+")
        print(f"| {title} |", *(f"{rate:.1f} |" for rate in rates), f"{spread(rates)} | {gain} |")
