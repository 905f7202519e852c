"""Credit by coverage against the same reward without it, on modules with several bugs.

It prints Markdown tables, draws the gain against the number of edits, and ends with a line of JSON. `credit_gain` is
what credit by coverage adds to pass@1, in points, at equal samples. Run again, it resumes.
"""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
from arms import parse_options, print_table, steps_in, train_stages
from matplotlib.figure import Figure

from repairgym.common import read_rows
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.tasks import Patch, find_spans, load_tasks

RECIPE = "credit-micro"
EXECUTION, SEQUENCE = {"kind": "execution"}, {"kind": "learned", "sequence": "sequence_reward"}
# By stage name. The arm that the recipe ships keeps its own, so a finished `credit-micro` can be extended.
ARMS = {
    "no-credit": ("No line credit", EXECUTION),
    "grpo": ("Credit by coverage", EXECUTION | {"by_coverage": True}),
}
MORE_ARMS = {
    "measured": ("Measured credit, as advantage", EXECUTION | {"measured": True, "credit": "advantage"}),
    "sequence": ("R_seq alone", SEQUENCE),
    "line": ("R_line, as published", SEQUENCE | {"line": "line_reward"}),
    "line-advantage": ("R_line, as advantage", SEQUENCE | {"line": "line_reward", "credit": "advantage"}),
}


def run_arms(run_dir: Path, seed: int, overrides: list[str], with_all: bool) -> tuple[dict[str, float], dict]:
    sft, grpo = (stage.model_dump(mode="json") for stage in load_recipe(RECIPE, overrides).stages)

    def arms(table: dict[str, tuple[str, dict]]) -> list[dict]:
        return [grpo | {"name": arm, "start_from": "sft", "rewards": [reward]} for arm, (_, reward) in table.items()]

    stages = [sft, *arms(ARMS)]
    if not with_all or not (run_dir / "stages/grpo/result.json").exists():
        results = train_stages(RECIPE, stages, run_dir, seed, overrides)
    if not with_all:
        return results
    longer = stages[1] | {"name": "equal-time", "steps": steps_in(run_dir, "no-credit", as_long_as="grpo")}
    samples, sequence, line = (stage.model_dump(mode="json") for stage in load_recipe("boostapr-micro").stages[2:5])
    samples |= {"start_from": "sft", "tasks": 800, "held_out_tasks": 150, "measure": "none"}
    learned = [samples, sequence | {"start_from": "sft", "calibration_share": 0}, line]
    return train_stages(RECIPE, [*stages, longer, *learned, *arms(MORE_ARMS)], run_dir, seed, overrides)


def rates_by_edits(run_dir: Path, arm: str) -> dict[int, float]:
    """Pass@1 in percent, by the number of edits that a task needs."""
    tasks = load_tasks(run_dir / "eval/tasks.jsonl")
    edits = {task.id: len(find_spans(Patch.from_files(task.reference), task.files)) for task in tasks}
    passes = defaultdict(list)
    for row in read_rows(run_dir / f"eval/{arm}.jsonl"):
        passes[edits[row.fields["task_id"]]].append(row.fields["status"] == "passed")
    return {count: 100 * fmean(passes[count]) for count in sorted(passes)}


def draw(runs: list[Path], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    curves, gains = figure.subplots(1, 2)
    rows = [[row.fields for row in read_rows(run / "metrics.jsonl")] for run in runs]
    plain = [rates_by_edits(run, "no-credit") for run in runs]

    def plot(axes, places, series, number: int, title: str, **style) -> None:
        axes.plot(places, np.mean(series, 0), label=title, color=f"C{number}", **style)
        axes.fill_between(places, np.min(series, 0), np.max(series, 0), alpha=0.12, color=f"C{number}", linewidth=0)

    for number, (arm, (title, _)) in enumerate(ARMS.items()):
        series = [[100 * row["reward"] for row in own if row["stage"] == arm] for own in rows]
        means = np.lib.stride_tricks.sliding_window_view(series, 10, axis=1).mean(-1)
        plot(curves, np.arange(means.shape[1]) + 10, means, number, title)
        if arm != "no-credit":
            pairs = zip((rates_by_edits(run, arm) for run in runs), plain, strict=True)
            series = [[own[count] - other[count] for count in other] for own, other in pairs]
            plot(gains, list(plain[0]), series, number, title, marker="o")
    curves.set(xlabel="Step (mean of the last 10; bands span the seeds)", title="Tests passed by training samples, %")
    gains.set(xlabel="Edits that the task needs", title="Held-out pass@1 over no line credit, points")
    gains.axhline(0, color="C0", linewidth=1)
    curves.legend(fontsize="small")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    options = parse_options(__doc__, "runs/bench-credit", all="also measured and learned credit, and equal time")
    runs = [options.out / f"seed-{seed}" for seed in options.seeds]
    rates, summaries = zip(
        *(run_arms(r, s, options.set, options.all) for r, s in zip(runs, options.seeds, strict=True)), strict=True
    )
    titles = {"sft": "SFT"} | {arm: title for arm, (title, _) in (ARMS | MORE_ARMS).items()}
    titles |= {"equal-time": "No line credit, for as long as credit by coverage"}
    titles = {arm: title for arm, title in titles.items() if arm in rates[0]}
    print_table(titles, options.seeds, list(rates))
    draw(runs, options.out / "credit.png")
    stages = [stage for summary in summaries for stage in summary["stages"]]
    seconds = {arm: round(fmean(each["train_seconds"] for each in stages if each["name"] == arm)) for arm in titles}
    gain = fmean(each["grpo"] - each["no-credit"] for each in rates)
    print(json.dumps({"credit_gain": round(gain, 1), "train_seconds": seconds}))
