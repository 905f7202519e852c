"""The commands that train a model and show how it went: `demo`, `train` and `report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from repairgym.common import InputError
from repairgym.jobs.cli.options import given_options
from repairgym.jobs.console import say, waiting

if TYPE_CHECKING:
    from repairgym.jobs.recipes.schema import Recipe

Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as seed=1 or stages.ppo.steps=20."),
]
RecipeSource = Annotated[str, Argument(help="A YAML file of training stages, or the name of one that is built in.")]
OnlyStage = Annotated[str | None, Option(help="Run only this stage of the recipe, such as sft or ppo.")]
Rerun = Annotated[bool, Option("--rerun", help="First discard the stage, and those that depend on it.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only estimate the workers' memory, with no GPU or weights.")]


def demo(overrides: Overrides = None, dry_run: DryRun = False) -> None:
    """Teach a small model to repair built-in tasks. It starts from a pretrained one, and runs on this machine."""
    train("demo", overrides, dry_run=dry_run)


def train(
    recipe: RecipeSource,
    overrides: Overrides = None,
    stage: OnlyStage = None,
    rerun: Rerun = False,
    dry_run: DryRun = False,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="Train a run for each of a setting's values. Give it again for more settings."),
    ] = None,
    address: Annotated[
        str | None, Option(help="A cluster's Ray dashboard, as http://HOST:8265, to run a sweep there as Ray jobs.")
    ] = None,
) -> None:
    """Train a model, following a recipe of stages. Run again with the same run_dir setting, it resumes."""
    from repairgym.jobs.recipes import sweeps

    if address is not None and not sweep:
        raise InputError("--address is for --sweep; to train one run on a cluster, use `repairgym submit`")
    for loaded in sweeps.sweep(recipe, overrides or (), sweep or ()):
        if dry_run:
            _estimate(loaded)
        elif address is None:
            _train_here(loaded, stage, rerun)
        else:
            from repairgym.jobs.remote import client

            print(client.submit(address, sweeps.queued(loaded), (), stage, rerun)[1], loaded.run_dir, flush=True)


def _estimate(loaded: "Recipe") -> None:
    with waiting("Estimating the run's memory and time"):
        from repairgym.jobs.resources.planning import dry_run

        dry_run(loaded)


def _train_here(loaded: "Recipe", stage: str | None, rerun: bool) -> None:
    from repairgym.jobs.cli.display import show_run
    from repairgym.jobs.store import RunFolder, locate
    from repairgym.jobs.training import train as job

    try:
        summary = job.train(loaded, stage=stage, rerun=rerun, may_fork=True)
    except KeyboardInterrupt:
        say(f"Stopped. Run the same command{', without --rerun,' if rerun else ''} to resume {locate(loaded.run_dir)}")
        raise
    show_run(RunFolder(loaded.run_dir), summary)


def report(
    context: Context,
    runs: Annotated[list[str], Argument(help="Folders of runs or evaluations, here or in object storage.")],
    out: Annotated[Path, Option(help="Where to write the page.")] = Path("report.html"),
    max_samples: Annotated[int, Option(min=0, help="How many samples the page may hold.")] = 20_000,
    watch: Annotated[
        bool, Option("--watch", help="Serve the page on this machine, and keep it current while the runs go on.")
    ] = False,
    port: Annotated[int, Option(min=0, max=65535, help="The port for --watch. With 0, any free one.")] = 8300,
) -> None:
    """Write an HTML page of curves, pass rates and samples. The page is one file, and needs no network."""
    from repairgym.jobs.report.page import write_page
    from repairgym.jobs.report.readers.sources import read_runs

    given = given_options(context)
    if watch and "out" in given:
        raise InputError("--watch serves the page and writes no file, so it takes no --out")
    if "port" in given and not watch:
        raise InputError("--port needs --watch")
    if watch:
        from repairgym.jobs.report.watch import watch as serve

        serve(runs, max_samples, port)
        return
    if out.is_file() and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} would overwrite a file that is no page")
    found = read_runs(runs, max_samples)
    write_page(found, out)
    num_held, num_stored = (sum(len(r.samples) for r in found.values()), sum(r.num_samples for r in found.values()))
    part = "" if num_held == num_stored else f" of {num_stored:,}"
    say(f"Wrote {out}, with {num_held:,}{part} samples")
