"""Arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Context, Option

from repairgym.common import InputError

if TYPE_CHECKING:
    from repairgym.sandbox import SandboxConfig

MODEL_SOURCE = "A Hugging Face name or folder, or NAME@URL for an OpenAI-compatible API."
SERVED_MODEL = "A Hugging Face name or folder, or the model's name at --endpoint."
FEEDBACK_SOURCE = f"none, execution (the tests' output), self (its own), or another model's. {MODEL_SOURCE}"

Tasks = Annotated[str, Argument(help="A file or folder of tasks, a published benchmark, or a Hugging Face data set.")]
TasksOut = Annotated[Path, Option(help="Where to write the tasks.")]
Retrieval = Annotated[
    Literal["bm25", "tests", "oracle"] | None,
    Option(help="How a repository's code is chosen: by the task's words, by its failing tests, or by its known fix."),
]
Backend = Annotated[
    Literal["bubblewrap", "docker"] | None,
    Option(help="What isolates the tests. By default bubblewrap, or Docker with --image."),
]
Image = Annotated[str | None, Option(help="The Docker image for tasks that name none.")]
Slots = Annotated[int | None, Option(min=1, help="Repairs that each worker tests at a time. By default one per core.")]
Address = Annotated[str | None, Option(help="A Ray cluster for the tests, from one of its nodes: auto, or HEAD:6379.")]
DashboardAddress = Annotated[
    str | None, Option(help="The cluster's Ray dashboard, as http://HOST:8265. By default that of `cluster up`.")
]
Endpoint = Annotated[str | None, Option(help="An OpenAI-compatible API, such as http://localhost:8000/v1.")]
Concurrency = Annotated[int, Option(min=1, help="How many requests are sent to a model's API at a time.")]
ReplyFormat = Annotated[
    Literal["diff", "edits", "whole"] | None,
    Option(
        help="How the model writes a repair: as a unified diff, search-and-replace edits, or whole files. "
        "By default as RepairGym trained it to; else edits for repositories, or whole."
    ),
]
ToolFormat = Annotated[
    Literal["text", "hermes", "qwen3_xml"] | None,
    Option(help="How the agent calls tools. By default as it was trained to, or else in plain text."),
]
MaxTimeouts = Annotated[int | None, Option(min=1, help="Skip a repair's other tests once this many have timed out.")]
FailFast = Annotated[
    bool, Option("--fail-fast", help="Stop a repair's tests at the first failure. It passes or fails as it would have.")
]
PromptTokens = Annotated[int, Option(min=1, help="The most tokens in a prompt.")]
ReplyTokens = Annotated[int, Option(min=1, help="The most tokens in a model's reply.")]
Seed = Annotated[int, Option(help="The random seed.")]
Temperature = Annotated[float, Option(min=0.001, max=100, help="The temperature of those samples.")]
Rounds = Annotated[int, Option(min=1, help="The most rounds. What still fails is given feedback and edited again.")]


def refuse_to_overwrite(out: Path | None, *inputs: str | Path | None) -> None:
    if out and out.is_file() and any(each and Path(each).exists() and out.samefile(each) for each in inputs):
        raise InputError(f"--out {out} would overwrite an input")


def sandbox_config(**options: object) -> "SandboxConfig":
    """Builds the sandbox's settings from the options that were given. An image implies Docker."""
    from repairgym.sandbox import SandboxConfig

    given = {name: value for name, value in options.items() if value is not None}
    if "image" in given:
        given.setdefault("backend", "docker")
    return SandboxConfig.model_validate(given)


def given_options(context: Context) -> set[str]:
    """The parameters that the user has given, even with their default values."""
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source is not None and source.name != "DEFAULT"}
