"""The `fix` command, which repairs the user's own code."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from repairgym.common import InputError
from repairgym.jobs.cli import options


def fix(
    path: Annotated[Path, Argument(help="The project's folder, or the one file to repair.")],
    test: Annotated[str, Option(metavar="COMMAND", help="A shell command that exits 0 when the code is right.")],
    model: Annotated[str | None, Option(help=f"{options.SERVED_MODEL} By default runs/demo/model.")] = None,
    apply: Annotated[bool, Option("--apply", help="Also write the repair into the files.")] = False,
    explain: Annotated[bool, Option("--explain", help="Print what is wrong in words, and no repair.")] = False,
    endpoint: options.Endpoint = None,
    concurrency: options.Concurrency = 8,
    samples: Annotated[
        int, Option(min=0, help="Samples in a round for each place that may hold the bug, beside the greedy reply.")
    ] = 8,
    temperature: options.Temperature = 1.0,
    seed: options.Seed = 0,
    feedback: Annotated[str | None, Option(help=f"The model's hints on the bug: {options.FEEDBACK_SOURCE}")] = None,
    rounds: options.Rounds = 3,
    reward_model: Annotated[
        str | None, Option(help="A trained sequence reward model's folder. It ranks repairs before they are tested.")
    ] = None,
    reply_format: options.ReplyFormat = None,
    max_prompt_tokens: options.PromptTokens = 4096,
    max_reply_tokens: options.ReplyTokens = 1024,
    timeout: Annotated[int, Option(min=1, max=7000, help="Seconds for one run of the test command.")] = 120,
    venv: Annotated[
        Path | None, Option(help="The tests' Python environment. By default the project's own, or the active one.")
    ] = None,
    setup: Annotated[
        str | None, Option(metavar="COMMAND", help="Installs what the tests need, online, in a copy of the project.")
    ] = None,
    backend: options.Backend = None,
    image: options.Image = None,
) -> None:
    """Repair your own failing code. It prints a diff that passes the tests, or exits 1 if it finds none."""
    from repairgym.jobs.console import say
    from repairgym.jobs.fixing.models import ModelsConfig, check_reward_model
    from repairgym.jobs.fixing.project import ProjectConfig, apply_repair, open_project
    from repairgym.jobs.fixing.run import examine, explanations, find_repair
    from repairgym.jobs.fixing.trials import CommandRunner

    if not test.strip():
        raise InputError("--test is empty; give the command that runs the tests")
    if explain and (apply or feedback in ("none", "execution")):
        raise InputError("--explain asks a model for feedback: no --apply, and no --feedback none or execution")
    if reward_model is not None:
        check_reward_model(reward_model)
    chosen = {"model": model, "endpoint": endpoint, "feedback": feedback, "reward_model": reward_model}
    sizes = {"max_prompt_tokens": max_prompt_tokens, "max_reply_tokens": max_reply_tokens, "concurrency": concurrency}
    sampling = {"rounds": rounds, "samples": samples, "temperature": temperature, "seed": seed}
    models = ModelsConfig.model_validate({**chosen, **sizes, **sampling, "reply_format": reply_format})
    sandbox = options.sandbox_config(backend=backend, image=image, slots=1, cache_size=0)
    with open_project(ProjectConfig(path=path, command=test, venv=venv, setup=setup, sandbox=sandbox)) as project:
        if (failing := examine(CommandRunner(project, timeout))) is None:
            say("The tests already pass. Nothing was changed.")
        elif explain:
            if not (texts := list(explanations(*failing, models))):
                say("The model gave no feedback in words. Name one that does with --feedback.")
                raise Exit(1)
            print("\n".join(texts), end="")
        elif (repair := find_repair(*failing, models)) is None:
            raise Exit(1)
        else:
            sys.stdout.buffer.write(project.diff(repair))
            sys.stdout.flush()
            if apply:
                apply_repair(project, repair)
            outcome = f"Changed {', '.join(repair)}." if apply else "Nothing was changed; --apply writes it."
            say(f"The tests pass with this diff. {outcome}")
