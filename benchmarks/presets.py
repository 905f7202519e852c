"""A short run of each variant of GRPO on the micro suite, all from one SFT model.

It shows that each one learns, and is too short to rank them. It prints a Markdown table. Run again, it resumes.
"""

from pathlib import Path

from arms import parse_options, print_table, train_stages

from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.recipes.stages.rl import PRESETS

RECIPE = "ppo-micro"
FROM_PPO = ("group_size", "temperature", "warmup_steps", "final_lr_share", "rewards")
# A step has two updates, because nothing is clipped in the first.
SHORT_RUN = {"kind": "grpo", "start_from": "sft", "steps": 30, "batch_tasks": 32, "minibatches": 2, "lr": 2e-4}


def run_arms(run_dir: Path, seed: int, overrides: list[str]) -> tuple[dict[str, float], dict]:
    sft, ppo = (stage.model_dump(mode="json") for stage in load_recipe(RECIPE, overrides).stages)
    arms = [{key: ppo[key] for key in FROM_PPO} | SHORT_RUN | {"name": name, "preset": name} for name in PRESETS]
    return train_stages(RECIPE, [sft, *arms], run_dir, seed, overrides)


if __name__ == "__main__":
    options = parse_options(__doc__, "runs/bench-presets")
    results = [run_arms(options.out / f"seed-{seed}", seed, options.set)[0] for seed in options.seeds]
    print_table({"sft": "SFT"} | {name: f"`{name}`" for name in PRESETS}, options.seeds, results)
