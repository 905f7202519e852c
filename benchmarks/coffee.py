"""Coffee-Gym's comparison of ways to train a feedback model. A seed's arms share its editor and SFT.

It prints a Markdown table. Run again, it resumes.
"""

from pathlib import Path

from arms import parse_options, print_table, train_stages

from repairgym.jobs.recipes.loading import load_recipe

TITLES = {
    "none": "No feedback",
    "sft": "SFT",
    "rejection": "Rejection sampling",
    "teacher_student": "DPO, teacher against student",
    "correct_wrong": "DPO, correct against wrong",
    "best_worst": "DPO, best against worst",
    "ppo": "PPO",
}
GROUP_SIZE = 10
OFFLINE = {"start_from": "sft", "epochs": 1, "batch_tasks": 16, "warmup_steps": 5, "final_lr_share": 0.1}


def run_arms(run_dir: Path, seed: int, overrides: list[str]) -> dict[str, float]:
    """The candidates are as many as PPO's samples, and as hot."""
    recipe = load_recipe("coffee-micro", overrides)
    stages, ppo = [stage.model_dump(mode="json") for stage in recipe.stages], recipe.stages[-1]
    num_tasks = max(ppo.steps * ppo.batch_tasks * ppo.group_size // GROUP_SIZE, 1)
    sampling = {"tasks": num_tasks, "group_size": GROUP_SIZE, "temperature": ppo.objective.temperature}
    lr = ppo.objective.lr
    stages += [
        {"kind": "candidates", "start_from": "sft", **sampling},
        {"kind": "sft", "name": "rejection", "lr": lr, **OFFLINE},
        *(
            {"kind": "dpo", "name": pairs, "pairs": pairs, "lr": lr / 10, "steps": -(-num_tasks // 16), **OFFLINE}
            for pairs in ("teacher_student", "correct_wrong", "best_worst")
        ),
    ]
    rates, summary = train_stages("coffee-micro", stages, run_dir, seed, overrides)
    return {"none": 100 * summary["editors"][-1]["held_out"]["none"]["pass_at_1"], **rates}


if __name__ == "__main__":
    options = parse_options(__doc__, "runs/bench-coffee")
    results = [run_arms(options.out / f"seed-{seed}", seed, options.set) for seed in options.seeds]
    print_table(TITLES, options.seeds, results)
