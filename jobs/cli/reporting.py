"""`report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from repairgym.common.errors import InputError


def report(
    runs: Annotated[list[str], Argument(help="Folders of runs or evaluations, here or in object storage.")],
    out: Annotated[Path, Option(help="Where to write the page.")] = Path("report.html"),
    max_samples: Annotated[int, Option(min=0, help="How many samples the page may hold.")] = 20_000,
) -> None:
    """Write one HTML page of curves, pass rates and samples. It needs no network."""
    from repairgym.jobs.console import say
    from repairgym.jobs.report.page import write_page
    from repairgym.jobs.report.sources import read_runs

    if out.is_file() and out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out} would overwrite a file that is no page")
    found = read_runs(runs, max_samples)
    write_page(found, out)
    num_held, num_stored = (sum(len(r.samples) for r in found.values()), sum(r.num_samples for r in found.values()))
    part = "" if num_held == num_stored else f" of {num_stored:,}"
    say(f"Wrote {out}, with {num_held:,}{part} samples")
