"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from repairgym.common.errors import InputError

if TYPE_CHECKING:
    from repairgym.sandbox.config import SandboxConfig

Tasks = Annotated[str, Argument(help="A file or folder of tasks, a published benchmark, or a Hugging Face data set.")]
Backend = Annotated[
    Literal["bubblewrap", "docker"] | None, Option(help="The container. By default bubblewrap, or Docker with --image.")
]
Image = Annotated[str | None, Option(help="The Docker image for tasks that name none.")]
Slots = Annotated[int | None, Option(min=1, help="Runs at a time, on each executor. By default one for each core.")]
Address = Annotated[
    str | None, Option(help="A Ray cluster to spread the tests over, from one of its nodes: auto, or HEAD:6379.")
]
DashboardAddress = Annotated[
    str | None, Option(help="The cluster's dashboard, as http://HOST:8265. By default that of `cluster up`.")
]
Endpoint = Annotated[str | None, Option(help="An OpenAI-compatible API, such as http://localhost:8000/v1.")]
Concurrency = Annotated[int, Option(min=1, help="Requests to the endpoint at a time.")]
ReplyFormat = Annotated[
    Literal["diff", "edits", "whole"] | None,
    Option(help="By default the one that RepairGym trained the model on; else edits for repositories, or whole."),
]
MaxTimeouts = Annotated[int | None, Option(min=1, help="Skip a repair's other tests once this many have timed out.")]


def refuse_to_overwrite(out: Path | None, *inputs: str | Path | None) -> None:
    if (
        out is not None
        and out.is_file()
        and any(each and Path(each).exists() and out.samefile(each) for each in inputs)
    ):
        raise InputError(f"--out {out} would overwrite an input")


def sandbox_config(**options: object) -> "SandboxConfig":
    from repairgym.sandbox.config import SandboxConfig

    given = {name: value for name, value in options.items() if value is not None}
    if "image" in given:
        given.setdefault("backend", "docker")
    return SandboxConfig.model_validate(given)
