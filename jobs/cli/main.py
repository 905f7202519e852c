"""The `repairgym` command: its subcommands, and the exit status of each kind of error."""

import os
import signal
import sys
from typing import Annotated

import typer

from repairgym.cluster.errors import ClusterError, Refused
from repairgym.cluster.network import restore_proxies
from repairgym.common import InfrastructureError, InputError
from repairgym.jobs.cli import cluster, fixing, grading, results, serving, submitting, tasks, training
from repairgym.jobs.cli.signals import stop_promptly
from repairgym.jobs.remote import head_jobs

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(training.demo)
app.command()(training.train)
app.command()(grading.grade)
app.command("eval")(grading.evaluate)
app.command()(fixing.fix)
app.command()(grading.reward_accuracy)
app.add_typer(tasks.app, name="tasks")
app.add_typer(cluster.app, name="cluster")
app.command()(submitting.submit)
app.add_typer(submitting.app, name="jobs")
app.command()(cluster.scale)
app.command()(serving.serve)
app.add_typer(head_jobs.app, name="head-job", hidden=True)
app.command()(training.report)
app.command()(results.compare)
app.command()(results.export)
app.command()(results.trajectories)
app.command()(cluster.doctor)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"repairgym {version('repairgym')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train language models to repair code, with rewards from running tests."""


def main() -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    restore_proxies()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.argv[1:2] in (["grade"], ["eval"], ["fix"], ["tasks"], ["reward-accuracy"]):
        stop_promptly()
    try:
        app()
    except (InputError, InfrastructureError, ClusterError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | Refused) else 3)


if __name__ == "__main__":
    main()
