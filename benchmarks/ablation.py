"""BoostAPR's ablation on the micro suite. A seed's arms share its SFT and reward models, and take as many samples.

It prints Markdown tables and draws each arm's pass rate during training. Run again, it resumes.
"""

from pathlib import Path

import numpy as np
from arms import parse_options, print_table, train_stages
from matplotlib.figure import Figure

from repairgym.common.rows import read_rows
from repairgym.jobs.recipes.loading import load_recipe

SEQUENCE = {"kind": "learned", "sequence": "sequence_reward"}
LINE = SEQUENCE | {"line": "line_reward"}
FORMAT, CUT_OFF = {"kind": "format"}, {"kind": "cut_off"}
# By stage name. The arm that the recipe ships keeps its own, so a finished `boostapr-micro` can be extended.
ARMS = {
    "sequence": ("R_seq on the last token", [SEQUENCE, FORMAT, CUT_OFF]),
    "line": ("R_line, as published", [LINE, FORMAT, CUT_OFF]),
    "sign-aware": ("R_line, sign-aware", [LINE | {"sign_aware": True}, FORMAT, CUT_OFF]),
    "ppo": ("R_line, as advantage", [LINE | {"credit": "advantage"}, FORMAT, CUT_OFF]),
    "measured": (
        "Measured credit, as advantage",
        [SEQUENCE | {"measured": True, "credit": "advantage"}, FORMAT, CUT_OFF],
    ),
    "execution": ("Execution reward", [{"kind": "execution", "partial_credit": 0}, CUT_OFF]),
}
MEASURES = {
    "R_seq reading the task: AUC": ("sequence_reward", "auc"),
    "R_seq reading the task: best of 8 passes": ("sequence_reward", "best_of_k"),
    "R_seq reading the diff alone: AUC": ("diff-only", "auc"),
    "R_seq reading the diff alone: best of 8 passes": ("diff-only", "best_of_k"),
    "R_line: the one harmful span is lowest": ("line_reward", "harmful_span_lowest"),
}
SMOOTHING_STEPS = 10


def run_arms(run_dir: Path, seed: int, overrides: list[str]) -> tuple[dict[str, float], dict]:
    """Pass@1 of SFT and of each arm, and the summary. An R_seq that reads only the diff is trained for comparison."""
    recipe = load_recipe("boostapr-micro", overrides)
    *shared, ppo = (stage.model_dump(mode="json") for stage in recipe.stages)
    arms = [ppo | {"name": arm, "start_from": "sft", "rewards": rewards} for arm, (_, rewards) in ARMS.items()]
    sequence = next(stage for stage in shared if stage["kind"] == "sequence_reward")
    diff_only = sequence | {"name": "diff-only", "start_from": "sft", "reads": "diff", "change": "diff"}
    return train_stages("boostapr-micro", [*shared, *arms, diff_only], run_dir, seed, overrides)


def print_reward_models(seeds: list[int], summaries: list[dict]) -> None:
    reports = [{model["name"]: model["held_out"] for model in summary["reward_models"]} for summary in summaries]
    print("\n| Reward model (chance) |", *(f"Seed {seed} |" for seed in seeds))
    print("|---" * (len(seeds) + 1) + "|")
    for title, (stage, measure) in MEASURES.items():
        rows = [report[stage][measure] for report in reports]
        print(
            f"| {title} |",
            *("none |" if r["value"] is None else f"{r['value']:.2f} ({r['chance']:.2f}) |" for r in rows),
        )


def draw_curves(runs: list[Path], path: Path) -> None:
    rows = [[row.fields for row in read_rows(run / "metrics.jsonl")] for run in runs]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = {"pass_rate": "Pass rate of executed training samples", "reward/learned": "R_seq of training samples"}
    for axes, (metric, label) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for number, (arm, (title, _)) in enumerate(ARMS.items()):
            series = [[row[metric] for row in own if row["stage"] == arm and metric in row] for own in rows]
            if all(series):
                curves = np.lib.stride_tricks.sliding_window_view(series, SMOOTHING_STEPS, axis=1).mean(-1)
                steps = np.arange(curves.shape[1]) + SMOOTHING_STEPS
                axes.plot(steps, curves.mean(0), label=title, color=f"C{number}")
                axes.fill_between(steps, curves.min(0), curves.max(0), alpha=0.1, color=f"C{number}", linewidth=0)
        axes.set(xlabel=f"Step (mean of the last {SMOOTHING_STEPS}; bands span the seeds)", title=label)
    figure.axes[0].legend(fontsize="small")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    options = parse_options(__doc__, "runs/bench-ablation")
    runs = [options.out / f"seed-{seed}" for seed in options.seeds]
    results = [run_arms(run, seed, options.set) for run, seed in zip(runs, options.seeds, strict=True)]
    print_table(
        {"sft": "SFT", **{arm: title for arm, (title, _) in ARMS.items()}},
        options.seeds,
        [rates for rates, _ in results],
    )
    print_reward_models(options.seeds, [summary for _, summary in results])
    draw_curves(runs, options.out / "ablation.png")
