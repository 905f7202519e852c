"""`doctor`."""

from typer import Exit

from repairgym.jobs.cli.options import Backend, Image, sandbox_config


def doctor(backend: Backend = None, image: Image = None) -> None:
    """Say what this machine can run, and how to mend what it cannot."""
    from repairgym.jobs.doctor import examine

    is_ready = True
    for finding in examine(sandbox_config(backend=backend, image=image)):
        mark = "ok" if finding.works else "FAIL" if finding.is_required else "no"
        print(f"{mark:5}{finding.subject:22}{finding.detail}")
        is_ready &= finding.works or not finding.is_required
    raise Exit(0 if is_ready else 3)
