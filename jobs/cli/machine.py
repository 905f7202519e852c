"""`doctor`."""

from itertools import chain
from typing import Annotated

from typer import Argument, Exit, Option

from repairgym.common.errors import InputError
from repairgym.jobs.cli.options import Backend, Image, sandbox_config


def doctor(
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="With --gpu: such as cluster.address=auto or learner.ranks=2."),
    ] = None,
    gpu: Annotated[
        bool, Option("--gpu", help="Also take a real training step on GPUs, and check its weights.")
    ] = False,
    backend: Backend = None,
    image: Image = None,
) -> None:
    """Say what this machine can run, and how to mend what it cannot."""
    from repairgym.jobs.cli.doctor import examine
    from repairgym.jobs.cli.gpu_check import check_gpus

    if overrides and not gpu:
        raise InputError(f"settings such as {overrides[0]} are for --gpu")
    is_ready, sandbox = True, sandbox_config(backend=backend, image=image)
    settings = [f"executor.backend={sandbox.backend}", f"executor.image={sandbox.image}", *(overrides or ())]
    for finding in chain(examine(sandbox), check_gpus(settings) if gpu else ()):
        mark = "ok" if finding.works else "FAIL" if finding.is_required else "no"
        print(f"{mark:5}{finding.subject:22}{finding.detail}", flush=True)
        is_ready &= finding.works or not finding.is_required
    raise Exit(0 if is_ready else 3)
