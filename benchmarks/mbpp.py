"""RL on bugs in MBPP against its SFT start, and against SFT continued for as long as RL took.

It prints each paired comparison, on the held-out bugs and on HumanEvalFix. Run again, it resumes.
"""

import argparse
from pathlib import Path

from arms import repairgym, steps_in, train_stages

from repairgym.jobs.recipes.loading import load_recipe

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/mbpp"), help="the run's folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to the recipe")
    parser.add_argument("--humanevalfix", default="bigcode/humanevalpack:python", help="where to read those tasks")
    options = parser.parse_args()
    recipe, run = load_recipe("mbpp", options.set), options.out
    sft, rl = (stage.model_dump(mode="json") for stage in recipe.stages)
    if not (run / "stages/rl/result.json").exists():
        train_stages("mbpp", [sft, rl], run, options.seed, options.set)
    longer = sft | {"name": "sft-longer", "start_from": "sft", "steps": steps_in(run, "sft", as_long_as="rl")}
    train_stages("mbpp", [sft, rl, longer], run, options.seed, options.set)
    limits = "--max-prompt-tokens", recipe.env.max_prompt_tokens, "--max-reply-tokens", recipe.env.max_reply_tokens
    evaluations = {name: run.with_name(f"{run.name}-humanevalfix") / name for name in ("sft", "rl", "sft-longer")}
    for name, folder in evaluations.items():
        repairgym("eval", run / "stages" / name / "model", options.humanevalfix, "--out", folder, *limits)
    for first, second in (("sft", "rl"), ("sft", "sft-longer"), ("sft-longer", "rl")):
        repairgym("compare", f"{run}:{first}", f"{run}:{second}")
        repairgym("compare", evaluations[first], evaluations[second])
