"""`fix`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from repairgym.common.errors import InputError
from repairgym.jobs.cli.options import Backend, Concurrency, Endpoint, Image, ReplyFormat, sandbox_config


def fix(
    path: Annotated[Path, Argument(help="The project's folder, or the one file to repair.")],
    test: Annotated[str, Option(metavar="COMMAND", help="A line for sh that exits 0 when the code is right.")],
    model: Annotated[
        str | None,
        Option(help="A Hugging Face name or folder, or the model's name at --endpoint. By default runs/demo/model."),
    ] = None,
    apply: Annotated[bool, Option("--apply", help="Also write the repair into the files.")] = False,
    explain: Annotated[bool, Option("--explain", help="Print feedback on the bug, and no repair.")] = False,
    endpoint: Endpoint = None,
    concurrency: Concurrency = 8,
    samples: Annotated[int, Option(min=0, help="Samples for each suspect in a round, beside the greedy reply.")] = 8,
    temperature: Annotated[float, Option(min=0.001, max=100, help="For those samples.")] = 1.0,
    seed: int = 0,
    feedback: Annotated[
        str | None,
        Option(help="What the model is told: none, execution, self, or a model's (a name, folder or NAME@URL)."),
    ] = None,
    rounds: Annotated[int, Option(min=1, help="What still fails is given feedback and edited again.")] = 3,
    reward_model: Annotated[str | None, Option(help="The folder of an R_seq, which ranks the repairs.")] = None,
    reply_format: ReplyFormat = None,
    max_prompt_tokens: Annotated[int, Option(min=1)] = 4096,
    max_reply_tokens: Annotated[int, Option(min=1)] = 1024,
    timeout: Annotated[int, Option(min=1, max=7000, help="Seconds for one run of the test command.")] = 120,
    venv: Annotated[
        Path | None, Option(help="The tests' Python environment. By default the project's own, or the active one.")
    ] = None,
    setup: Annotated[
        str | None, Option(metavar="COMMAND", help="Installs what the tests need, in the copy and with the network.")
    ] = None,
    backend: Backend = None,
    image: Image = None,
) -> None:
    """Repair your own failing code, and print a diff that passes its tests. Exits 1 if it finds none."""
    from repairgym.jobs.console import say
    from repairgym.jobs.fixing.applying import apply_repair
    from repairgym.jobs.fixing.models import ModelsConfig, check_reward_model
    from repairgym.jobs.fixing.project import ProjectConfig, open_project
    from repairgym.jobs.fixing.run import examine, explanations, find_repair
    from repairgym.jobs.fixing.search import SearchConfig
    from repairgym.jobs.fixing.trials import Tester

    if not test.strip():
        raise InputError("--test is empty; give the command that runs the tests")
    if explain and (apply or feedback in ("none", "execution")):
        raise InputError("--explain asks a model for feedback: no --apply, and no --feedback none or execution")
    if reward_model is not None:
        check_reward_model(reward_model)
    models = ModelsConfig(
        model=model,
        endpoint=endpoint,
        concurrency=concurrency,
        feedback=feedback,
        reward_model=reward_model,
        reply_format=reply_format,
        max_prompt_tokens=max_prompt_tokens,
        max_reply_tokens=max_reply_tokens,
    )
    search = SearchConfig(rounds=rounds, samples=samples, temperature=temperature, seed=seed)
    sandbox = sandbox_config(backend=backend, image=image, slots=1, cache_size=0)
    with open_project(ProjectConfig(path=path, command=test, venv=venv, setup=setup, sandbox=sandbox)) as project:
        if (failing := examine(Tester(project, timeout))) is None:
            say("The tests already pass. Nothing was changed.")
        elif explain:
            if not (texts := list(explanations(*failing, models))):
                say("The model gave no feedback in words. Name one that does with --feedback.")
                raise Exit(1)
            print("\n".join(texts), end="")
        elif (repair := find_repair(*failing, models, search)) is None:
            raise Exit(1)
        else:
            sys.stdout.buffer.write(project.diff(repair))
            sys.stdout.flush()
            if apply:
                apply_repair(project, repair)
            outcome = f"Changed {', '.join(repair)}." if apply else "Nothing was changed; --apply writes it."
            say(f"The tests pass with this diff. {outcome}")
