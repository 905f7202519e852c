"""`cluster` and `scale`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from repairgym.common.cache import cache_folder
from repairgym.common.errors import InputError
from repairgym.jobs.cli.options import DashboardAddress

app = Typer(help="Start and stop Ray on this machine.", no_args_is_help=True)
on_head = Typer(hidden=True)


@app.command()
def up(
    ray_options: Annotated[list[str] | None, Argument(help="After --, more options for `ray start`.")] = None,
    join: Annotated[str | None, Option(help="The head's HOST:PORT. Without it, this is the head.")] = None,
    host: Annotated[str | None, Option(help="This machine's address. A head needs it for others to join.")] = None,
    port: Annotated[int, Option(min=1, max=65535)] = 6379,
    dashboard_port: Annotated[int, Option(min=1, max=65535)] = 8265,
    sandbox: Annotated[int, Option(min=0, help="Cores to set aside for tests. Executors then go only to such.")] = 0,
    cpus: Annotated[int | None, Option(min=0, help="Cores for the other roles. By default the rest.")] = None,
    gpus: Annotated[int | None, Option(min=0, help="By default all.")] = None,
    storage: Annotated[
        str | None, Option(help="Where jobs' run folders go: a shared disk, s3:// or gs://. By default ~/repairgym.")
    ] = None,
) -> None:
    """Start a head, or join one. It runs in the background until `cluster down`."""
    from repairgym.cluster.nodes import NodeConfig, start_node
    from repairgym.common.storage import Bucket, is_remote

    if storage is not None and join is not None:
        raise InputError("--storage is for the head, where the jobs' drivers run")
    if storage is not None and is_remote(storage):
        Bucket(storage)
    elif storage is not None:
        storage = str(Path(storage).expanduser().resolve())
    config = NodeConfig(join, host, port, dashboard_port, cpus, gpus, sandbox, storage, ray_options or ())
    node = start_node(config, cache_folder() / "nodes")
    print(f"Joined {node.address}" if join else f"Ray dashboard: {node.dashboard}")
    if not join:
        print("It asks for the token in RAY_AUTH_TOKEN, or else in ~/.ray/auth_token")
    if host and not join:
        print(f"Other machines join with: RAY_AUTH_TOKEN=... repairgym cluster up --join {node.address}")


@app.command()
def down() -> None:
    """Stop what `cluster up` started on this machine, and no other Ray."""
    from repairgym.cluster.nodes import started_nodes, stop_node

    nodes = started_nodes(records := cache_folder() / "nodes")
    for node in sorted(nodes, key=lambda node: node.dashboard is not None):
        stop_node(node, records)
        print(f"Stopped {'the head' if node.dashboard else 'a node of'} {node.address}")
    if not nodes:
        print("`cluster up` has started nothing on this machine")


@app.command()
def status(address: DashboardAddress = None) -> None:
    """List the cluster's nodes, and the jobs that are running."""
    from repairgym.jobs.remote.client import connect
    from repairgym.jobs.remote.display import show_jobs, show_nodes

    dashboard = connect(address)
    print(f"Ray dashboard: {dashboard.address}")
    show_nodes(dashboard.nodes())
    show_jobs([job for job in dashboard.jobs() if not job.status.is_terminal()], "No job is running")


def scale(
    role: Annotated[Literal["executors"], Argument()],
    count: Annotated[int, Argument(min=1, help="How many workers.")],
    most: Annotated[int | None, Option("--max", help="The pool then follows its queue, from COUNT to this.")] = None,
    job: Annotated[str | None, Option(help="A job's id, a run's name or `serve`, where several are running.")] = None,
    wait: Annotated[float, Option(min=0, help="Seconds to wait for the pool to get there.")] = 120,
    address: DashboardAddress = None,
) -> None:
    """Resize the pool of a running job or service. A worker that must leave first finishes its tests."""
    from repairgym.jobs.remote import client

    if most is not None and most < count:
        raise InputError(f"--max {most} is below {count}")
    load = client.scale(client.connect(address), job, count, most or count, wait)
    notes = {"starting": "starting, or waiting for a node", "draining": "finishing their tests"}
    print(
        f"{load['run']} has {load['ready']} {role}",
        *(f"{load[k]} more {n}" for k, n in notes.items() if load[k]),
        sep="; ",
    )


@on_head.command("scale")
def scale_there(run: str, least: int, most: int, seconds: float) -> None:
    from repairgym.jobs.remote import head_jobs

    head_jobs.scale(run, least, most, seconds)


@on_head.command()
def offer(location: str, everything: bool = False) -> None:
    from repairgym.jobs.remote import head_jobs

    head_jobs.offer(location, everything)
