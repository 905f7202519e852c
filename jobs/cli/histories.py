"""`tasks pairs`, `tasks add-tests` and `tasks add-feedback`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from repairgym.common.errors import InputError
from repairgym.jobs.cli.options import Address, Backend, Concurrency, Endpoint, Image, Slots, sandbox_config

Folder = Annotated[Path, Argument(help="The folder that `tasks pairs` wrote.")]
Tokens = Annotated[int, Option(min=1)]


def pairs(
    log: Annotated[str, Argument(help="Submissions as CSV, JSON Lines or Parquet; or the published Coffee data set.")],
    out: Annotated[Path, Option(help="The data set's folder.")],
    problems: Annotated[list[Path] | None, Option(help="The problems' descriptions and tests.")] = None,
    column: Annotated[list[str] | None, Option(metavar="ROLE=NAME", help="Such as author=Login.")] = None,
    language: Annotated[
        Literal["python", "java", "c", "cpp", "javascript"] | None, Option(help="Of rows that name none.")
    ] = None,
    accepted: Annotated[list[str] | None, Option(help="A verdict that means a pass, in place of the usual.")] = None,
    dates: Annotated[Literal["day-first", "month-first"] | None, Option(help="How to read 03/04/2024.")] = None,
    held_out: Annotated[float, Option(min=0, help="Pairs to hold out, by whole problems; below 1, a share.")] = 0.1,
    verify: Annotated[bool, Option("--verify", help="Run every submission, and compare the log's verdicts.")] = False,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Make repair tasks from a submission log, by pairing each rejected program with its author's accepted one."""
    from repairgym.jobs.datasets.histories.assembly import assemble
    from repairgym.jobs.datasets.histories.folder import DataFolder
    from repairgym.jobs.datasets.histories.pairing import read_histories, store_pairs
    from repairgym.jobs.datasets.histories.runner import Runner
    from repairgym.tasks.histories.log import LogConfig

    if malformed := next((each for each in column or () if "=" not in each), None):
        raise InputError(f"--column {malformed}: write it as ROLE=NAME, such as author=Login")
    folder = DataFolder(out)
    if inside := next((p for p in [Path(log), *(problems or ())] if p.resolve().parent == folder.path.resolve()), None):
        raise InputError(f"{inside} is in --out {out}, whose files are rewritten; keep it elsewhere")
    columns = {role.strip().lower(): name for role, name in (each.split("=", 1) for each in column or ())}
    config = LogConfig(columns=columns, language=language, accepted=tuple(accepted or ()), dates=dates)
    histories = read_histories(log, config, problems or ())
    with folder.locked(must_have_pairs=False):
        runner = Runner(folder.path, sandbox_config(backend=backend, image=image, slots=slots), address)
        store_pairs(histories, folder, runner, held_out, verify=verify)
        assemble(folder, runner)


def add_tests(
    data: Folder,
    model: Annotated[str | None, Option(help="Proposes inputs. Without one, sample inputs are only mutated.")] = None,
    endpoint: Endpoint = None,
    concurrency: Concurrency = 8,
    per_problem: Annotated[int, Option(min=1, help="The most tests to add to a problem.")] = 35,
    seed: Annotated[int, Option(min=0)] = 0,
    max_prompt_tokens: Tokens = 4096,
    max_reply_tokens: Tokens = 256,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Synthesise tests for the problems of a data set, and report how many rejected programs they catch."""
    from repairgym.jobs.datasets.histories import synthesis
    from repairgym.jobs.datasets.histories.assembly import assemble
    from repairgym.jobs.datasets.histories.folder import DataFolder
    from repairgym.jobs.datasets.histories.runner import Runner
    from repairgym.jobs.datasets.histories.writer import Writer

    if endpoint is not None and model is None:
        raise InputError("--endpoint needs --model, the model's name there")
    writer = None if model is None else Writer(model, endpoint, concurrency, max_prompt_tokens, max_reply_tokens)
    with (folder := DataFolder(data)).locked(must_have_pairs=True):
        runner = Runner(folder.path, sandbox_config(backend=backend, image=image, slots=slots), address)
        synthesis.add_tests(folder, runner, writer, per_problem, seed)
        assemble(folder, runner)


def add_feedback(
    data: Folder,
    model: Annotated[str, Option(help="A Hugging Face name or folder, or the model's name at --endpoint.")],
    endpoint: Endpoint = None,
    concurrency: Concurrency = 8,
    max_prompt_tokens: Tokens = 4096,
    max_reply_tokens: Tokens = 256,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Have a model write correct and wrong feedback for the pairs of a data set."""
    from repairgym.jobs.datasets.histories import feedback
    from repairgym.jobs.datasets.histories.assembly import assemble
    from repairgym.jobs.datasets.histories.folder import DataFolder
    from repairgym.jobs.datasets.histories.runner import Runner
    from repairgym.jobs.datasets.histories.writer import Writer

    with (folder := DataFolder(data)).locked(must_have_pairs=True):
        feedback.add_feedback(folder, Writer(model, endpoint, concurrency, max_prompt_tokens, max_reply_tokens))
        assemble(folder, Runner(folder.path, sandbox_config(backend=backend, image=image, slots=slots), address))
