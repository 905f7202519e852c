"""Options that several commands share."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

if TYPE_CHECKING:
    from repairgym.sandbox.config import SandboxConfig
    from repairgym.tasks.verdict import Grader

Backend = Annotated[
    Literal["bubblewrap", "docker"] | None, Option(help="The container. By default bubblewrap, or Docker with --image.")
]
Image = Annotated[str | None, Option(help="The Docker image for tasks that name none.")]
Slots = Annotated[int | None, Option(min=1, help="Runs at a time. By default one for each core.")]


def sandbox_config(**options: object) -> "SandboxConfig":
    from repairgym.sandbox.config import SandboxConfig

    given = {name: value for name, value in options.items() if value is not None}
    if "image" in given:
        given.setdefault("backend", "docker")
    return SandboxConfig.model_validate(given)


@contextlib.contextmanager
def open_grader(**options: object) -> Iterator["Grader"]:
    from repairgym.sandbox.grader import LocalGrader

    with LocalGrader(sandbox_config(**options)) as grader:
        grader.check()
        yield grader
