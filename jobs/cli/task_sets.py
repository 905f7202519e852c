"""The `tasks` commands that look at, prepare and rewrite a set of tasks."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from repairgym.common import InfrastructureError, InputError
from repairgym.jobs.cli import options
from repairgym.jobs.console import say


def check(
    tasks: options.Tasks,
    out: Annotated[Path | None, Option(help="Where to write the sound tasks: those that pass this check.")] = None,
    shortcuts: Annotated[bool, Option("--shortcuts", help="Also list tasks that a cheat can pass.")] = False,
    fair: Annotated[bool, Option("--fair", help="Keep tasks with a leak or an unguessable need out of --out.")] = False,
    max_timeouts: options.MaxTimeouts = None,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """List the tasks that are flaky, broken or unfair. Each bug must fail and each known fix must pass, twice over."""
    from repairgym.jobs.evaluation.checking import examine
    from repairgym.jobs.evaluation.grade import describe
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.jobs.evaluation.journal import Journal
    from repairgym.tasks import load_tasks, save_tasks

    options.refuse_to_overwrite(out, tasks)
    loaded = load_tasks(tasks)
    config = options.sandbox_config(backend=backend, image=image, slots=slots, max_timeouts=max_timeouts, cache_size=0)
    with open_grader(config, loaded, address) as grader, Journal(grader, config, out) as journal:
        checks = examine(loaded, grader, journal, shortcuts=shortcuts)
    for each in checks:
        if each.finding != "sound":
            print(f"{each.finding}\t{each.task.id}\t{' '.join(each.reason.split())[:300]}")
        for flag, reason in each.flags:  # Standard output lists only the tasks that are not kept.
            (print if fair else say)(f"{flag}\t{each.task.id}\t{reason[:300]}")
    if out is not None:
        save_tasks(out, [each.task for each in checks if each.finding == "sound" and not (fair and each.flags)])
    findings: Counter[str] = Counter(each.finding for each in checks)
    kept = "sound ones that are not flagged" if fair else "sound ones"
    say(f"{describe(findings)}{f'; wrote the {kept} to {out}' if out else ''}")
    if flags := Counter(flag for each in checks for flag in dict(each.flags)):
        say(f"Flagged as unfair: {describe(flags)}. `repairgym tasks describe` writes other descriptions")
    if findings["unchecked"]:
        raise InfrastructureError(f"{findings['unchecked']} tasks could not be run")


def convert(tasks: options.Tasks, out: options.TasksOut) -> None:
    """Write tasks as RepairGym's JSON Lines. They may be a benchmark, or in any other form that it can read."""
    from repairgym.tasks import load_tasks, save_tasks

    options.refuse_to_overwrite(out, tasks)
    loaded = load_tasks(tasks)
    save_tasks(out, loaded)
    say(f"Wrote {out}: {len(loaded)} tasks")


def prepare(
    tasks: options.Tasks,
    out: Annotated[Path | None, Option(help="Where to write the tasks that could be prepared.")] = None,
    disk_gb: Annotated[float | None, Option(min=1e-3, help="The most disk that each node may use for them.")] = None,
    parallel: Annotated[
        int | None, Option(min=1, help="How many each worker prepares at a time. By default 4.")
    ] = None,
    backend: options.Backend = None,
    image: options.Image = None,
    address: options.Address = None,
) -> None:
    """Pull images and set up repositories before a run. It needs no GPU, and it can resume."""
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.jobs.evaluation.preparation import Preparer
    from repairgym.sandbox import environment_key
    from repairgym.tasks import load_tasks, save_tasks

    options.refuse_to_overwrite(out, tasks)
    loaded = load_tasks(tasks)
    config = options.sandbox_config(backend=backend, image=image, disk_gb=disk_gb, parallel_pulls=parallel)
    with open_grader(config, loaded, address, may_drop=True) as grader:
        preparer = Preparer(grader)
        ready = [task for window in preparer.windows(loaded, "tasks") for task in window]
        needed, capacity = len({environment_key(task) for task in ready if task.has_environment}), grader.capacity()
    for task_id, cause in preparer.left_out.items():
        print(f"unprepared\t{task_id}\t{' '.join(cause.split())[:300]}")
    preparer.raise_unless_any(ready)
    if out is not None:
        save_tasks(out, ready)
    say(f"{len(ready)} of {len(loaded)} tasks can run, in {needed} environments")
    if capacity is not None and capacity < needed:
        say(f"The disk budget holds about {capacity} of them, so a run will fetch the others again")


def show(
    tasks: options.Tasks,
    task_id: Annotated[str | None, Argument(help="The task to show. By default the first.")] = None,
    recipe: Annotated[str | None, Option(help="A recipe, whose model and prompt settings are then used.")] = None,
    model: Annotated[str | None, Option(help="The model whose chat template and tokens are used.")] = None,
    agent: Annotated[bool, Option("--agent", help="Show the first prompt of an agent.")] = False,
    reply_format: options.ReplyFormat = None,
    retrieval: options.Retrieval = None,
    max_prompt_tokens: Annotated[int | None, Option(min=1, help="By default the recipe's, or 4096.")] = None,
    backend: options.Backend = None,
    image: options.Image = None,
    address: options.Address = None,
) -> None:
    """Print the exact prompt that a model gets for a task."""
    from repairgym.common.schema import suggest
    from repairgym.jobs.evaluation.showing import choose_prompting, show_prompt
    from repairgym.tasks import load_tasks

    by_id = {task.id: task for task in load_tasks(tasks)}
    if task_id is not None and task_id not in by_id:
        raise InputError(f"{tasks} has no task {task_id!r}; {suggest(task_id, list(by_id))}")
    task = by_id[task_id or next(iter(by_id))]
    settings = {"reply_format": reply_format, "retrieval": retrieval, "max_prompt_tokens": max_prompt_tokens}
    env, model = choose_prompting(task, recipe, model, settings | {"agent": {} if agent else None})
    show_prompt(task, env, model, options.sandbox_config(backend=backend, image=image), address)


def describe(
    tasks: options.Tasks,
    out: options.TasksOut,
    model: Annotated[str | None, Option(help=f"A model to write bug reports. {options.SERVED_MODEL}")] = None,
    endpoint: options.Endpoint = None,
    concurrency: options.Concurrency = 8,
    max_prompt_tokens: options.PromptTokens = 4096,
    max_reply_tokens: options.ReplyTokens = 512,
    backend: options.Backend = None,
    image: options.Image = None,
    slots: options.Slots = None,
    address: options.Address = None,
) -> None:
    """Describe each task by its failing tests. A model can also write a bug report from those."""
    from repairgym.envs import EnvConfig
    from repairgym.jobs.datasets.descriptions import describe_by_model, describe_by_tests
    from repairgym.jobs.evaluation.graders import open_grader
    from repairgym.tasks import load_tasks, save_tasks

    if endpoint is not None and model is None:
        raise InputError("--endpoint needs --model, the model's name there")
    options.refuse_to_overwrite(out, tasks)
    loaded, writer = load_tasks(tasks), None
    if model is not None:
        from repairgym.jobs.evaluation.cached_policy import open_cached

        env = EnvConfig(max_prompt_tokens=max_prompt_tokens, max_reply_tokens=max_reply_tokens)
        writer = open_cached(model, endpoint, concurrency, env, out.with_name(f".{out.name}.work"))
    with open_grader(options.sandbox_config(backend=backend, image=image, slots=slots), loaded, address) as grader:
        described = describe_by_tests(loaded, grader)
    if writer is not None:
        described = describe_by_model(described, writer)
    save_tasks(out, described)
    counts = Counter(task.described_by and f"described by {task.described_by}" for task in described)
    say(f"Wrote {out}: " + ", ".join(f"{count} {how or 'as they were'}" for how, count in counts.items()))


def split(
    tasks: options.Tasks,
    out: Annotated[Path, Option(help="The folder for train.jsonl and held_out.jsonl.")],
    held_out: Annotated[
        float | None, Option(min=1e-6, help="How many tasks to hold out or, below 1, a share. By default 0.1.")
    ] = None,
    since: Annotated[datetime | None, Option(formats=["%Y-%m-%d"], help="Hold out the tasks from this day on.")] = None,
) -> None:
    """Split tasks as a training run does. No training task then holds the answer to a held-out one."""
    from repairgym.jobs.training.inputs.leaks import notes_on, without_answers
    from repairgym.tasks import load_tasks, save_tasks
    from repairgym.tasks.split import split_by_date, split_tasks

    if since and held_out:
        raise InputError("give --since or --held-out, not both")
    paths = [out / "train.jsonl", out / "held_out.jsonl"]
    for path in paths:
        options.refuse_to_overwrite(path, tasks)
    loaded = load_tasks(tasks)
    train, rest = split_by_date(loaded, since.date()) if since else split_tasks(loaded, held_out or 0.1)
    train, leaks = without_answers(train, {"held-out": rest})
    for note in notes_on(leaks, has_agent=False):
        say(note)
    for path, own in zip(paths, (train, rest), strict=True):
        save_tasks(path, own)
        say(f"Wrote {path}: {len(own)} tasks")
