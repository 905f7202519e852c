"""The commands that run recipes on a cluster: `submit` and `jobs`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from repairgym.jobs.cli.options import DashboardAddress
from repairgym.jobs.cli.training import OnlyStage, Overrides, RecipeSource, Rerun
from repairgym.jobs.console import say, waiting

if TYPE_CHECKING:
    from repairgym.cluster.dashboard import Dashboard

app = Typer(help="Watch, stop and fetch the jobs of a cluster.", no_args_is_help=True)
Job = Annotated[str, Argument(help="The job's id, as `submit` and `jobs list` print it.")]
Follow = Annotated[bool, Option("--follow", "-f", help="Show the log until the job ends, and exit as it does.")]


def submit(
    recipe: RecipeSource,
    overrides: Overrides = None,
    stage: OnlyStage = None,
    rerun: Rerun = False,
    include: Annotated[list[Path] | None, Option(help="Another file or folder that your reward code needs.")] = None,
    follow: Follow = False,
    address: DashboardAddress = None,
) -> None:
    """Train on a cluster, as a Ray job. It uploads local tasks and reward code, and prints the job's id."""
    from repairgym.jobs.recipes.loading import load_recipe
    from repairgym.jobs.remote import client

    dashboard, job = client.submit(address, load_recipe(recipe, overrides or ()), include or (), stage, rerun)
    say(f"Ray dashboard: {dashboard.address}/#/jobs/{job}")
    print(job, flush=True)
    if follow:
        _follow(dashboard, job)


@app.command("list")
def list_jobs(address: DashboardAddress = None) -> None:
    """List the jobs that were submitted."""
    from repairgym.jobs.remote.client import connect, show_jobs

    show_jobs(connect(address).jobs(), "No job has been submitted")


@app.command()
def logs(job: Job, follow: Follow = False, address: DashboardAddress = None) -> None:
    """Print a job's log."""
    from repairgym.jobs.remote.client import connect

    if follow:
        _follow(connect(address), job)
    else:
        print(connect(address).logs(job), end="")


@app.command()
def status(job: Job, address: DashboardAddress = None) -> None:
    """Print a job's state, folder and last line of log. States are pending, running, succeeded, failed and stopped."""
    from repairgym.jobs.remote.client import connect, folder_of, status_of

    dashboard = connect(address)
    found, log = dashboard.job(job), dashboard.logs(job)
    print(status_of(found))
    if folder := folder_of(log):
        print(f"Run folder: {folder}")
    print(log.strip().splitlines()[-1] if log.strip() else found.message)


@app.command()
def stop(job: Job, address: DashboardAddress = None) -> None:
    """Stop a job once it has saved its training step. Submit it again to resume."""
    from repairgym.jobs.remote.client import connect, status_of

    with waiting("Waiting for the job to save its step"):
        stopped = connect(address).stop(job)
    print(status_of(stopped))


@app.command()
def fetch(
    job: Annotated[str, Argument(help="A job's id, or its recipe's run_dir setting.")],
    out: Annotated[Path | None, Option(help="A new folder. By default runs/JOB.")] = None,
    everything: Annotated[bool, Option("--all", help="Also copy each training stage's own files.")] = False,
    address: DashboardAddress = None,
) -> None:
    """Copy a job's results to this machine. They are its summary, metrics, samples, evaluations and final model."""
    from repairgym.jobs.remote import client

    out = out or Path("runs", Path(job).name)
    with waiting("Fetching the run"):
        client.fetch(client.connect(address), job, out, everything=everything)
    print(f"Fetched to {out}")


def _follow(dashboard: "Dashboard", job: str) -> None:
    """Prints the job's log until it ends, and exits with a status that says how it ended."""
    from repairgym.jobs.remote.client import status_of

    try:
        ended = dashboard.follow(job, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        say(f"The job goes on. To end it: repairgym jobs stop {job}")
        raise
    say(f"{job} {status_of(ended)}")
    raise Exit({"succeeded": 0, "stopped": 130}.get(status_of(ended), 2 if ended.driver_exit_code == 2 else 3))
