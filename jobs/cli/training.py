"""`demo` and `train`."""

from typing import Annotated

from typer import Argument, Option

Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as seed=1 or stages.ppo.steps=20.")
]
RecipeSource = Annotated[str, Argument(help="A shipped recipe's name, or a YAML file.")]
OnlyStage = Annotated[str | None, Option(help="Run only this stage.")]
Rerun = Annotated[bool, Option("--rerun", help="First discard the stage, and those that rest on it.")]
DryRun = Annotated[
    bool, Option("--dry-run", help="Only show the plan and estimate each role's memory. It needs no GPU or weights.")
]


def demo(overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Teach a small pretrained model to repair built-in tasks, on this machine."""
    train("demo", overrides, dry_run=dry_run)


def train(
    recipe: RecipeSource,
    overrides: Overrides = None,
    stage: OnlyStage = None,
    rerun: Rerun = False,
    dry_run: DryRun = False,
) -> None:
    """Run a recipe. Run again with the same run_dir, it resumes."""
    from repairgym.jobs.cli.display import show_run
    from repairgym.jobs.console import say
    from repairgym.jobs.recipes.loading import load_recipe
    from repairgym.jobs.store.run_folder import RunFolder, locate
    from repairgym.jobs.training import train as job

    loaded = load_recipe(recipe, overrides or ())
    if dry_run:
        from repairgym.jobs.resources.dry_run import dry_run as show_estimate

        show_estimate(loaded)
        return
    try:
        summary = job.train(loaded, stage=stage, rerun=rerun)
    except KeyboardInterrupt:
        say(f"Stopped. Run the same command{', without --rerun,' if rerun else ''} to resume {locate(loaded.run_dir)}")
        raise
    show_run(RunFolder(loaded.run_dir), summary)
