"""The commands that use a finished run or evaluation: `compare`, `export` and `trajectories`."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal

from typer import Argument, Option

_SIDE = "A run or RUN:STAGE, a sweep's folder of seeds, or an evaluation."


def compare(
    first: Annotated[str, Argument(help=_SIDE)],
    second: Annotated[str, Argument(help=_SIDE)],
    benchmark: Annotated[str | None, Option(help="One of the runs' benchmarks. By default the held-out tasks.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Say whether one run or stage beats another. It pairs their greedy attempts at the tasks that they share."""
    from repairgym.jobs.evaluation.statistics import FEWEST_PROGRAMS
    from repairgym.jobs.report import comparison

    found = comparison.compare(first, second, benchmark)
    if as_json:
        print(json.dumps(asdict(found) | {"gain": found.gain.as_json(), "winner": found.winner}))
        return
    for name, rates in zip(found.names, found.rates, strict=True):
        seeds = f" over {len(rates)} seeds ({', '.join(f'{rate:.1%}' for rate in rates)})" if len(rates) > 1 else ""
        print(f"{name} passes {fmean(rates):.1%}{seeds}")
    gain, low, high = (f"{100 * each:+.1f}" for each in (found.gain.value, found.gain.low, found.gain.high))
    print(f"On {found.num_tasks} tasks the second gains {gain} points, with a 95% interval of {low} to {high}.")
    print(f"It does better on {found.num_better} tasks and worse on {found.num_worse}.")
    if found.num_unshared:
        print(f"{found.num_unshared} more tasks are left out, because not every run attempted them.")
    if found.num_programs < FEWEST_PROGRAMS:
        print(f"A winner takes at least {FEWEST_PROGRAMS} programs, and these tasks come from {found.num_programs}.")
    print(f"{found.winner} is better." if found.winner else "The difference could be chance.")


def export(
    model: Annotated[str, Argument(help="A run's folder, or a stage's model or adapter folder.")],
    repository: Annotated[str, Argument(help="The repository on the Hub, as OWNER/NAME. It is made if need be.")],
    public: Annotated[bool, Option("--public", help="Let anyone see it. By default it is private.")] = False,
    base_model: Annotated[str | None, Option(help="For an adapter: the Hub's name for the model under it.")] = None,
) -> None:
    """Push a trained model to the Hugging Face Hub. It uses HF_TOKEN, or the token of `hf auth login`."""
    from repairgym.jobs.store import hub

    print(hub.export(model, repository, public=public, base_model=base_model))


def trajectories(
    sources: Annotated[
        list[Path], Argument(help="Folders of `eval --agent` or of Harbor jobs, or files of ATIF or mini-swe-agent.")
    ],
    out: Annotated[Path, Option(help="A .jsonl file, or a new folder that gets a .json file for each episode.")],
    form: Annotated[
        Literal["atif", "messages"], Option("--format", help="ATIF, or the chat messages that other trainers take.")
    ] = "atif",
    keep_all: Annotated[
        bool, Option("--all", help="Also keep the episodes that did not pass or finish, or that repeat another.")
    ] = False,
    results: Annotated[Path | None, Option(help="The results of `grade`, for episodes that have no verdict.")] = None,
) -> None:
    """Turn an agent's episodes into SFT data. It keeps those that passed, and says what it left out.

    A recipe's `demonstrations` stage takes the output as its `file`.
    """
    from repairgym.jobs.trajectories import selection

    tally = selection.export(sources, out, form, keep_all=keep_all, results=results)
    print(f"Wrote {len(tally.kept)} of {tally.total} episodes to {out}. Tasks covered: {len(set(tally.kept))}.")
    for line in tally.reasons():
        print(line)
