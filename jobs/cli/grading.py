"""The commands that measure repairs and models: `grade`, `eval` and `reward-accuracy`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from repairgym.common import InfrastructureError, InputError
from repairgym.jobs.cli import options
from repairgym.jobs.console import say, waiting


def grade(
    tasks: options.Tasks,
    out: Annotated[Path, Option(help="Where to write the results, as JSON Lines.")],
    predictions: Annotated[Path | None, Argument(help="A file of the repairs to grade.")] = None,
    reference: Annotated[bool, Option("--reference", help="Grade each task's known correct repair.")] = False,
    buggy: Annotated[bool, Option("--buggy", help="Grade each task's code as it is, unrepaired.")] = False,
    coverage: Annotated[bool, Option("--coverage", help="Record the lines that each Python test ran.")] = False,
    cache: Annotated[bool, Option(help="Run identical repairs once.")] = True,
    fail_fast: options.FailFast = False,
    max_timeouts: options.MaxTimeouts = None,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """Run the tests on given repairs. If it is stopped, the same command resumes."""
    from repairgym.jobs.evaluation.grade import Repairs, describe, grade_to_file, plan_grading
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.jobs.evaluation.journal import Journal
    from repairgym.tasks import load_tasks

    if (predictions is not None) + reference + buggy != 1:
        raise InputError("give exactly one of PREDICTIONS, --reference and --buggy")
    options.refuse_to_overwrite(out, tasks, predictions)
    repairs: Repairs = predictions or ("reference" if reference else "buggy")
    work = plan_grading(load_tasks(tasks), repairs, "status" if fail_fast else "tests")
    settings = {"coverage": coverage, "cache_size": None if cache else 0, "max_timeouts": max_timeouts}
    config = options.sandbox_config(backend=backend, image=image, slots=slots, **settings)
    with open_grader(config, work.tasks, address) as grader, Journal(grader, config, out) as journal:
        statuses = grade_to_file(work, journal, out)
    say(f"Wrote {out}: {describe(statuses)}")
    if statuses["executor_error"]:
        raise InfrastructureError(f"{statuses['executor_error']} repairs could not be run; the results say why")


def evaluate(
    context: Context,
    model: Annotated[str, Argument(help=options.SERVED_MODEL)],
    tasks: options.Tasks,
    out: Annotated[Path | None, Option(help="The folder for replies and results. By default under runs/eval.")] = None,
    endpoint: options.Endpoint = None,
    concurrency: options.Concurrency = 8,
    parameter: Annotated[
        list[str] | None, Option(help="NAME=VALUE for each request to --endpoint, such as reasoning_effort=high.")
    ] = None,
    samples: Annotated[int, Option(min=0, help="Samples of each task for pass@k, beside the greedy reply.")] = 0,
    temperature: options.Temperature = 0.2,
    seed: options.Seed = 0,
    feedback: Annotated[str | None, Option(help=f"Give the model hints on the bug: {options.FEEDBACK_SOURCE}")] = None,
    rounds: options.Rounds = 1,
    entry_point: Annotated[
        str | None, Option("--env", metavar="MODULE:CLASS", help="Your own RL environment, to run each task in.")
    ] = None,
    agent: Annotated[
        bool, Option("--agent", help="Let the model read, test and edit the code with tools, over several turns.")
    ] = False,
    tool: Annotated[
        list[str] | None,
        Option(help="A tool of the agent: shell, view, search, edit, test, submit or MODULE:FUNCTION."),
    ] = None,
    external_agent: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="An agent with its own prompts, tools and loop.")
    ] = None,
    tool_format: options.ToolFormat = None,
    max_turns: Annotated[
        int | None, Option(min=1, help="The most replies in an episode. By default as the agent was trained, or 8.")
    ] = None,
    reply_format: options.ReplyFormat = None,
    retrieval: options.Retrieval = "bm25",
    max_prompt_tokens: options.PromptTokens = 4096,
    max_reply_tokens: options.ReplyTokens = 1024,
    fail_fast: options.FailFast = False,
    max_timeouts: options.MaxTimeouts = None,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """Measure how often a model's repairs pass the tests.

    It reports pass@k, the chance that one of k samples passes. Run again with the same --out, it resumes.
    """
    from repairgym.actors import open_policy
    from repairgym.common.yaml_text import parse_yaml
    from repairgym.jobs.cli.display import show_evaluation, show_rounds
    from repairgym.jobs.evaluation.advisers import open_adviser
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.jobs.evaluation.journal import Journal
    from repairgym.jobs.evaluation.rounds import evaluate_editor
    from repairgym.jobs.evaluation.run import EvalConfig, evaluate_model
    from repairgym.jobs.store import trained_env
    from repairgym.tasks import Detail, load_tasks

    loaded = load_tasks(tasks)
    has_repository = any(task.repository for task in loaded)
    if bad := next((each for each in parameter or () if "=" not in each), None):
        raise InputError(f"--parameter: expected NAME=VALUE, got {bad!r}")
    pairs = (each.split("=", 1) for each in parameter or ())
    settings: dict[str, object] = {"endpoint_parameters": {name: parse_yaml(text, name) for name, text in pairs}}
    settings |= {"max_prompt_tokens": max_prompt_tokens, "max_reply_tokens": max_reply_tokens, "retrieval": retrieval}
    settings |= {"entry_point": entry_point, "max_turns": max_turns}
    if trained_env(model).agent is not None:  # It keeps the limits of its training, unless others are given.
        settings |= dict.fromkeys({"max_prompt_tokens", "max_reply_tokens"} - options.given_options(context))
    acting = {"tools": tool, "tool_format": tool_format, "external": external_agent}
    if agent or any(acting.values()):
        settings["agent"] = {key: value for key, value in acting.items() if value}
    env = trained_env(model, "edits" if has_repository else "whole", reply_format=reply_format, **settings)
    if env.agent is not None and (rounds > 1 or address):
        raise InputError("an agent's sessions run on this machine, and it takes no --rounds or --address")
    as_editor = env.agent is None and (feedback is not None or rounds > 1)
    if as_editor and fail_fast:
        raise InputError("--feedback and --rounds use every test's result, so they take no --fail-fast")
    if as_editor and (samples or has_repository or entry_point):
        raise InputError(
            "--feedback and --rounds sample greedily, so they take no --samples, --env or repository tasks"
        )
    adviser = open_adviser(feedback, concurrency, env) if feedback and env.agent is not None else None
    config = EvalConfig(
        model=model, endpoint=endpoint, env=env, samples=samples, temperature=temperature, seed=seed, feedback=feedback
    )
    names = [_short_name(model), Path(tasks).stem]
    if as_editor or adviser:
        names.append(_short_name(feedback or "none"))
    out = out or Path("runs/eval", "-".join(names))
    sandbox = options.sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=max_timeouts)
    with (
        open_grader(sandbox, loaded, address, may_drop=not as_editor) as grader,
        Journal(grader, sandbox, out / "results.jsonl") as journal,
    ):
        if as_editor:
            show_rounds(evaluate_editor(config, feedback or "none", rounds, concurrency, loaded, journal, out), out)
        else:
            with waiting(f"Loading {model}"):
                policy = open_policy(model, endpoint, concurrency, env, 2 if adviser else 1)
            detail: Detail = "status" if fail_fast else "tests"
            show_evaluation(evaluate_model(config, loaded, policy, grader, journal, out, adviser, detail), out)


def _short_name(model: str) -> str:
    return "-".join(Path(model.partition("@")[0]).parts[-2:]).strip("/.")


def reward_accuracy(
    tasks: options.Tasks,
    editor: Annotated[list[str] | None, Option(help=f"An editor. {options.MODEL_SOURCE}")] = None,
    judge: Annotated[list[str] | None, Option(help=f"A judge. {options.MODEL_SOURCE}")] = None,
    out: Annotated[Path, Option(help="The folder for replies and results.")] = Path("runs/reward-accuracy"),
    edits: Annotated[int, Option(min=1, help="An editor's fixes for each feedback, which are averaged.")] = 1,
    temperature: Annotated[float, Option(min=0, max=100, help="The editors' sampling temperature.")] = 0.4,
    seed: options.Seed = 0,
    concurrency: options.Concurrency = 8,
    max_prompt_tokens: options.PromptTokens = 4096,
    max_reply_tokens: options.ReplyTokens = 1024,
    max_timeouts: options.MaxTimeouts = None,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """Compare models that score written feedback on bugs.

    Each must tell the tasks' correct feedback from their wrong feedback. An editor fixes the code as the feedback says,
    and the tests give the score. A judge rates the feedback from 1 to 5.
    """
    from repairgym.actors import split_source
    from repairgym.envs import Editing
    from repairgym.jobs.cli.display import show_reward_accuracy
    from repairgym.jobs.evaluation.cached_policy import open_cached
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.jobs.evaluation.scorers import JUDGE_TOKENS, paired_feedback, rate_editor, rate_judge
    from repairgym.jobs.store import exclusive_folder, trained_env, write_json
    from repairgym.tasks import load_tasks

    if not editor and not judge:
        raise InputError("give at least one --editor or --judge")
    loaded = load_tasks(tasks)
    requests, editing = paired_feedback(loaded, seed), Editing(edits=edits, temperature=temperature)
    sandbox = options.sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=max_timeouts)
    named = [*(("editor", each) for each in editor or ()), *(("judge", each) for each in judge or ())]
    models = []
    for kind, source in named:
        limit = max_reply_tokens if kind == "editor" else min(max_reply_tokens, JUDGE_TOKENS)
        trained = source if kind == "editor" else None
        env = trained_env(trained, max_prompt_tokens=max_prompt_tokens, max_reply_tokens=limit)
        models.append(open_cached(*split_source(source), concurrency, env, out, len(named)))
    with (
        exclusive_folder(out, marker=".repairgym-accuracy", kind="a comparison's folder"),
        open_grader(sandbox, loaded, address) as grader,
    ):
        scorers = [
            {"kind": kind, "model": model.model}
            | (rate_editor(model, requests, editing, grader) if kind == "editor" else rate_judge(model, requests))
            for (kind, _), model in zip(named, models, strict=True)
        ]
        summary = {"num_tasks": len(requests) // 2, "scorers": scorers}
        write_json(out / "summary.json", summary)
    show_reward_accuracy(summary, out)
