"""The `serve` command, which starts the HTTP API."""

import contextlib
import os
from typing import Annotated, Any

from typer import Argument, Option

from repairgym.common import InputError
from repairgym.jobs.cli.options import MODEL_SOURCE, Backend, Image
from repairgym.jobs.console import announce_dashboard, say


def serve(
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Settings to change, such as limits.memory_mb=512."),
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    host: Annotated[str, Option(help="Where to listen. Beyond localhost, set REPAIRGYM_TOKEN.")] = "127.0.0.1",
    tasks: Annotated[str | None, Option(help="Tasks that a request may name by id.")] = None,
    model: Annotated[str | None, Option(help=f"Writes repairs. {MODEL_SOURCE}")] = None,
    feedback_model: Annotated[str | None, Option(help=f"Says what is wrong with code. {MODEL_SOURCE}")] = None,
    editor: Annotated[str | None, Option(help=f"Fixes code as feedback says, to score it. {MODEL_SOURCE}")] = None,
    sequence_reward: Annotated[str | None, Option(help="The folder of a reward model for whole repairs.")] = None,
    line_reward: Annotated[str | None, Option(help="The folder of one for each block of changed lines.")] = None,
    backend: Backend = None,
    image: Image = None,
    address: Annotated[str | None, Option(help="A Ray cluster to join. The API then listens on its head.")] = None,
) -> None:
    """Grade, score and repair code over HTTP. The trainers verl, OpenRLHF and TRL can get their rewards from it."""
    from repairgym.actors import resolve_model_path, split_source
    from repairgym.cluster.network import check_listenable, is_loopback
    from repairgym.cluster.session import ray_session
    from repairgym.jobs.api.config import TOKEN_VARIABLE, ServiceConfig
    from repairgym.jobs.recipes.loading import overridden
    from repairgym.tasks import load_tasks

    if not (token := os.environ.get(TOKEN_VARIABLE)) and not is_loopback(host):
        raise InputError(f"this API runs code, so on {host} it needs a token: set {TOKEN_VARIABLE}")
    executor = {"backend": backend or ("docker" if image else None), "image": image}
    data: dict[str, Any] = {"executor": {name: value for name, value in executor.items() if value}}
    for role, source in {"repair": model, "feedback": feedback_model, "editor": editor}.items():
        if source is not None:
            name, endpoint = split_source(source)
            data[role] = {"model": name if endpoint else resolve_model_path(name), "endpoint": endpoint}
    data["sequence_reward"] = sequence_reward and resolve_model_path(sequence_reward)
    data["line_reward"] = line_reward and resolve_model_path(line_reward)
    data["tasks"] = tasks and (os.path.abspath(tasks) if os.path.exists(tasks.partition(":")[0]) else tasks)
    config = overridden(ServiceConfig, data, overrides or (), "serve")
    if config.tasks:
        load_tasks(config.tasks)
    if not (address or os.environ.get("RAY_ADDRESS")):
        check_listenable(host, port, "--port")
    say("Starting Ray and the API")
    session = ray_session(address, dashboard=True, announce=announce_dashboard, echo=False)
    with contextlib.suppress(KeyboardInterrupt), session:
        from repairgym.jobs.api.app import run

        run(config, host, port, token)
