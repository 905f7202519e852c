"""The commands that prepare machines: `cluster`, `scale` and `doctor`."""

from itertools import chain
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from repairgym.common import Bucket, InputError, cache_folder, is_remote
from repairgym.jobs.cli.options import Backend, DashboardAddress, Image, sandbox_config
from repairgym.jobs.console import waiting

app = Typer(help="Start and stop Ray on this machine.", no_args_is_help=True)


@app.command()
def up(
    ray_options: Annotated[list[str] | None, Argument(help="After --, more options for `ray start`.")] = None,
    join: Annotated[str | None, Option(help="The head node's HOST:PORT. Without it, this is the head.")] = None,
    host: Annotated[str | None, Option(help="This machine's address. A head needs it for others to join.")] = None,
    port: Annotated[int, Option(min=1, max=65535, help="The head's port, which other machines join.")] = 6379,
    dashboard_port: Annotated[int, Option(min=1, max=65535, help="The port of the head's Ray dashboard.")] = 8265,
    sandbox: Annotated[int, Option(min=0, help="Cores to reserve for tests, which then run on no others.")] = 0,
    cpus: Annotated[int | None, Option(min=0, help="Cores for all other work. By default the rest.")] = None,
    gpus: Annotated[int | None, Option(min=0, help="How many GPUs Ray may use. By default all.")] = None,
    storage: Annotated[
        str | None, Option(help="Where jobs store results: a shared disk, s3:// or gs://. By default ~/repairgym.")
    ] = None,
) -> None:
    """Start a Ray head node, or join one. It runs in the background until `cluster down`."""
    from repairgym.cluster.local.nodes import NodeConfig, start_node

    if storage is not None and join is not None:
        raise InputError("--storage is for the head, where the jobs' drivers run")
    if storage is not None and is_remote(storage):
        Bucket(storage)  # Refuses a bad URL before Ray starts.
    elif storage is not None:
        storage = str(Path(storage).expanduser().resolve())
    config = NodeConfig(join, host, port, dashboard_port, cpus, gpus, sandbox, storage, ray_options or ())
    with waiting("Starting Ray"):
        node = start_node(config, cache_folder() / "nodes")
    print(f"Joined {node.address}" if join else f"Ray dashboard: {node.dashboard}")
    if not join:
        print("It asks for the token in RAY_AUTH_TOKEN, or else in ~/.ray/auth_token")
    if host and not join:
        print(f"Other machines join with: RAY_AUTH_TOKEN=... repairgym cluster up --join {node.address}")


@app.command()
def down() -> None:
    """Stop what `cluster up` started on this machine. Any other Ray is left running."""
    from repairgym.cluster.local.nodes import started_nodes, stop_node

    records = cache_folder() / "nodes"
    nodes = started_nodes(records)
    for node in sorted(nodes, key=lambda node: node.dashboard is not None):
        stop_node(node, records)
        print(f"Stopped {'the head' if node.dashboard else 'a node of'} {node.address}")
    if not nodes:
        print("`cluster up` has started nothing on this machine")


@app.command()
def status(address: DashboardAddress = None) -> None:
    """List the cluster's nodes, and the jobs that are running."""
    from repairgym.jobs.remote.client import connect, show_jobs, show_nodes

    dashboard = connect(address, to_any_run=True)
    print(f"Ray dashboard: {dashboard.address}")
    show_nodes(dashboard.nodes())
    show_jobs([job for job in dashboard.jobs() if not job.status.is_terminal()], "No job is running")


def scale(
    role: Annotated[Literal["executors"], Argument(help="Executors are the workers that run tests.")],
    count: Annotated[int, Argument(min=1, help="How many workers.")],
    most: Annotated[int | None, Option("--max", help="Autoscale with the queue, from COUNT up to this.")] = None,
    job: Annotated[str | None, Option(help="A job's id, a run's name or `serve`, where several are running.")] = None,
    wait: Annotated[float, Option(min=0, help="Seconds to wait for the new number of workers.")] = 120,
    address: DashboardAddress = None,
) -> None:
    """Change how many workers run a job's tests. It also works on `serve`. Tests that have begun are finished."""
    from repairgym.jobs.remote import client

    if most is not None and most < count:
        raise InputError(f"--max {most} is below {count}")
    load = client.scale(client.connect(address, to_any_run=True), job, count, most or count, wait)
    notes = {"starting": "starting, or waiting for a node", "draining": "finishing their tests"}
    changing = [f"{load[state]} more {note}" for state, note in notes.items() if load[state]]
    print(f"{load['run']} has {load['ready']} {role}", *changing, sep="; ")


def doctor(
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Recipe settings for --gpu, such as cluster.address=auto."),
    ] = None,
    gpu: Annotated[bool, Option("--gpu", help="Also take a training step on GPUs, and sync weights.")] = False,
    backend: Backend = None,
    image: Image = None,
) -> None:
    """Check what this machine can run. It says how to fix what is missing."""
    from repairgym.jobs.cli.doctor import check_gpus, check_machine

    if overrides and not gpu:
        raise InputError(f"settings such as {overrides[0]} are for --gpu")
    is_ready, sandbox = True, sandbox_config(backend=backend, image=image)
    settings = [f"executor.backend={sandbox.backend}", f"executor.image={sandbox.image}", *(overrides or ())]
    for finding in chain(check_machine(sandbox), check_gpus(settings) if gpu else ()):
        mark = "ok" if finding.works else "FAIL" if finding.is_required else "no"
        print(f"{mark:5}{finding.subject:22}{finding.detail}", flush=True)
        is_ready &= finding.works or not finding.is_required
    raise Exit(0 if is_ready else 3)
