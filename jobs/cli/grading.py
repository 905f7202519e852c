"""`grade` and `eval`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from repairgym.common.errors import InfrastructureError, InputError
from repairgym.jobs.cli.options import (
    Address,
    Backend,
    Concurrency,
    Endpoint,
    Image,
    MaxTimeouts,
    ReplyFormat,
    Slots,
    Tasks,
    refuse_to_overwrite,
    sandbox_config,
)


def grade(
    tasks: Tasks,
    out: Annotated[Path, Option(help="Where to write the results, as JSON Lines.")],
    predictions: Annotated[Path | None, Argument(help="The repairs to grade.")] = None,
    reference: Annotated[bool, Option("--reference", help="Grade each task's reference repair.")] = False,
    buggy: Annotated[bool, Option("--buggy", help="Grade each task as it is.")] = False,
    coverage: Annotated[bool, Option("--coverage", help="Record the lines that each Python test ran.")] = False,
    cache: Annotated[bool, Option(help="Run identical repairs once.")] = True,
    max_timeouts: MaxTimeouts = None,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Run the tests on given repairs."""
    from repairgym.jobs.console import say
    from repairgym.jobs.evaluation.grade import describe, grade_to_file, plan_grading
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.tasks.sources import load_tasks

    if (predictions is not None) + reference + buggy != 1:
        raise InputError("give exactly one of PREDICTIONS, --reference and --buggy")
    refuse_to_overwrite(out, tasks, predictions)
    work = plan_grading(load_tasks(tasks), predictions or ("reference" if reference else "buggy"))
    options = {"coverage": coverage, "cache_size": None if cache else 0, "max_timeouts": max_timeouts}
    config = sandbox_config(backend=backend, image=image, slots=slots, **options)
    with open_grader(config, work.tasks, address) as grader:
        statuses = grade_to_file(work.submissions, work.count, grader, out)
    say(f"Wrote {out}: {describe(statuses)}")
    if statuses["executor_error"]:
        raise InfrastructureError(f"{statuses['executor_error']} repairs could not be run; the results say why")


def evaluate(
    model: Annotated[str, Argument(help="A Hugging Face name or folder, or the model's name at --endpoint.")],
    tasks: Tasks,
    out: Annotated[Path | None, Option(help="The folder for replies and results. By default under runs/eval.")] = None,
    endpoint: Endpoint = None,
    concurrency: Concurrency = 8,
    parameter: Annotated[
        list[str] | None, Option(help="NAME=VALUE for each request to --endpoint, such as reasoning_effort=high.")
    ] = None,
    samples: Annotated[int, Option(min=0, help="Samples of each task for pass@k, beside the greedy reply.")] = 0,
    temperature: Annotated[float, Option(min=0.001, max=100, help="For those samples.")] = 0.2,
    seed: int = 0,
    feedback: Annotated[
        str | None,
        Option(help="Makes MODEL an editor, given: none, execution, self, or a model's (a name, folder or NAME@URL)."),
    ] = None,
    rounds: Annotated[int, Option(min=1, help="What still fails is given feedback and edited again.")] = 1,
    entry_point: Annotated[
        str | None, Option("--env", metavar="MODULE:CLASS", help="A custom environment to run the episodes in.")
    ] = None,
    max_turns: Annotated[int, Option(min=1, help="The most replies in an episode of that environment.")] = 8,
    reply_format: ReplyFormat = None,
    retrieval: Annotated[Literal["bm25", "oracle"], Option(help="How a repository's code is chosen.")] = "bm25",
    max_prompt_tokens: Annotated[int, Option(min=1)] = 4096,
    max_reply_tokens: Annotated[int, Option(min=1)] = 1024,
    max_timeouts: MaxTimeouts = None,
    backend: Backend = None,
    image: Image = None,
    slots: Slots = None,
    address: Address = None,
) -> None:
    """Sample repairs, grade them and report pass@k. Run again with the same --out, it resumes."""
    from repairgym.actors.rollout.frozen import open_policy
    from repairgym.common.yaml_text import parse_yaml
    from repairgym.jobs.cli.display import show_evaluation, show_rounds
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.jobs.evaluation.replies import EvalConfig
    from repairgym.jobs.evaluation.rounds import evaluate_editor
    from repairgym.jobs.evaluation.run import evaluate_model
    from repairgym.jobs.store.run_folder import trained_env
    from repairgym.sandbox.environments import Environments
    from repairgym.tasks.sources import load_tasks

    loaded, as_editor = load_tasks(tasks), feedback is not None or rounds > 1
    has_repository = any(task.repository for task in loaded)
    if as_editor and (samples or has_repository or entry_point):
        raise InputError(
            "--feedback and --rounds take one greedy reply a round: no --samples, --env or repository tasks"
        )
    if bad := next((each for each in parameter or () if "=" not in each), None):
        raise InputError(f"--parameter: expected NAME=VALUE, got {bad!r}")
    pairs = (each.split("=", 1) for each in parameter or ())
    settings: dict[str, object] = {"endpoint_parameters": {name: parse_yaml(text, name) for name, text in pairs}}
    settings |= {"max_prompt_tokens": max_prompt_tokens, "max_reply_tokens": max_reply_tokens, "retrieval": retrieval}
    settings |= {"entry_point": entry_point, "max_turns": max_turns}
    env = trained_env(model, "edits" if has_repository else "whole", reply_format=reply_format, **settings)
    config = EvalConfig(model=model, endpoint=endpoint, env=env, samples=samples, temperature=temperature, seed=seed)
    names = [_short_name(model), Path(tasks).stem, *([_short_name(feedback or "none")] if as_editor else [])]
    out = out or Path("runs/eval", "-".join(names))
    sandbox = sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=max_timeouts)
    with open_grader(sandbox, loaded, address) as grader:
        if as_editor:
            show_rounds(evaluate_editor(config, feedback or "none", rounds, concurrency, loaded, grader, out), out)
        else:
            policy = open_policy(model, endpoint, concurrency, env)
            show_evaluation(evaluate_model(config, loaded, policy, grader, Environments(sandbox), out), out)


def _short_name(model: str) -> str:
    return "-".join(Path(model.partition("@")[0]).parts[-2:]).strip("/.")
