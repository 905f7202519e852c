"""The `repairgym` command."""

import os
import signal
import sys

import typer

from repairgym.cluster.errors import ClusterError, Refused
from repairgym.cluster.session import restore_proxies
from repairgym.common.errors import InfrastructureError, InputError
from repairgym.jobs.cli import (
    cluster,
    feedback,
    fixing,
    grading,
    machine,
    reporting,
    serving,
    submitting,
    tasks,
    training,
)

app = typer.Typer(
    help="Train language models to repair code, with rewards from running tests.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(training.demo)
app.command()(training.train)
app.command()(grading.grade)
app.command("eval")(grading.evaluate)
app.command()(fixing.fix)
app.command()(feedback.reward_accuracy)
app.add_typer(tasks.app, name="tasks")
app.add_typer(cluster.app, name="cluster")
app.command()(submitting.submit)
app.add_typer(submitting.app, name="jobs")
app.command()(cluster.scale)
app.command()(serving.serve)
app.add_typer(cluster.on_head, name="errand", hidden=True)  # Clients of earlier releases use this name.
app.command()(reporting.report)
app.command()(machine.doctor)


def main() -> None:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    restore_proxies()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except (InputError, Refused) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except (InfrastructureError, ClusterError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(3)


if __name__ == "__main__":
    main()
