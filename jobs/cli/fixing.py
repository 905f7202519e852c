"""The `fix` command, which repairs the user's own code."""

import io
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from repairgym.common import InputError, encoding_of, open_data
from repairgym.jobs.cli import options
from repairgym.jobs.console import say

_AGENT_PROMPT_TOKENS = 32_000
_AGENT_OPTIONS = ("agent", "issue", "tool_format", "max_turns", "transcript")
_SEARCH_OPTIONS = ("explain", "samples", "temperature", "seed", "rounds", "reward_model", "reply_format")


def fix(
    context: Context,
    path: Annotated[Path, Argument(help="The project's folder, or a file to repair.")],
    test: Annotated[str, Option(metavar="COMMAND", help="A shell command that exits 0 when the code is right.")],
    more_files: Annotated[list[Path] | None, Argument(help="Further files that may change.")] = None,
    model: Annotated[str | None, Option(help=f"{options.SERVED_MODEL} By default runs/demo/model.")] = None,
    apply: Annotated[bool, Option("--apply", help="Also write the repair into the files.")] = False,
    explain: Annotated[bool, Option("--explain", help="Print what is wrong in words, and no repair.")] = False,
    agent: Annotated[
        bool, Option("--agent", help="Let the model read, test and edit the code with tools, in any language.")
    ] = False,
    issue: Annotated[Path | None, Option(help="A text file that describes the bug to the agent.")] = None,
    tool_format: options.ToolFormat = None,
    max_turns: Annotated[int, Option(min=1, help="The most replies that the agent may write.")] = 30,
    transcript: Annotated[Path | None, Option(help="A JSON Lines file for the agent's whole conversation.")] = None,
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
    from repairgym.jobs.evaluation.advisers import open_adviser
    from repairgym.jobs.fixing.agent import repair_as_agent
    from repairgym.jobs.fixing.applying import apply_repair, diff_of
    from repairgym.jobs.fixing.models import ModelsConfig, check_reward_model, is_trained_agent, open_repairer
    from repairgym.jobs.fixing.project import ProjectConfig, open_project
    from repairgym.jobs.fixing.run import examine, explanations, find_repair
    from repairgym.jobs.fixing.trials import CommandRunner
    from repairgym.tasks.patches.git_headers import quoted

    if not test.strip():
        raise InputError("--test is empty; give the command that runs the tests")
    if explain and (apply or feedback in ("none", "execution")):
        raise InputError("--explain asks a model for feedback: no --apply, and no --feedback none or execution")
    given = options.given_options(context)
    agent = bool(given.intersection(_AGENT_OPTIONS)) or is_trained_agent(model)
    if agent and (unused := [name for name in _SEARCH_OPTIONS if name in given]):
        raise InputError(f"an agent takes no --{unused[0].replace('_', '-')}")
    if agent and "max_prompt_tokens" not in given:
        max_prompt_tokens = _AGENT_PROMPT_TOKENS
    if transcript is not None and transcript.exists():
        raise InputError(f"--transcript {transcript} exists; give a new file")
    description = ""
    if issue is not None:
        with open_data(issue) as data:
            description = io.TextIOWrapper(data, encoding_of(data.peek(2))).read()
    if reward_model is not None:
        check_reward_model(reward_model)
    chosen = {"model": model, "endpoint": endpoint, "feedback": feedback, "reward_model": reward_model}
    sizes = {"max_prompt_tokens": max_prompt_tokens, "max_reply_tokens": max_reply_tokens, "concurrency": concurrency}
    sampling = {"rounds": rounds, "samples": samples, "temperature": temperature, "seed": seed}
    acting = {"agent": {"tool_format": tool_format} if tool_format else {}, "max_turns": max_turns} if agent else {}
    models = ModelsConfig.model_validate({**chosen, **sizes, **sampling, **acting, "reply_format": reply_format})
    sandbox = options.sandbox_config(backend=backend, image=image, slots=1, cache_size=0)
    where = {"path": path, "more_files": more_files or (), "any_language": agent}
    config = ProjectConfig.model_validate({**where, "command": test, "venv": venv, "setup": setup, "sandbox": sandbox})
    with open_project(config) as project:
        if (failing := examine(CommandRunner(project, timeout))) is None:
            say("The tests already pass. Nothing was changed.")
        elif explain:
            if not (texts := list(explanations(*failing, models))):
                say("The model gave no feedback in words. Name one that does with --feedback.")
                raise Exit(1)
            print("\n".join(texts), end="")
        else:
            if agent:
                repairer = open_repairer(models)
                adviser = open_adviser(feedback, concurrency, repairer.env) if feedback else None
                repair = repair_as_agent(*failing, repairer, description, transcript, adviser)
            else:
                found = find_repair(*failing, models)
                repair = None if found is None else dict(project.files(found))
            if repair is None:
                raise Exit(1)
            sys.stdout.buffer.write(diff_of(project, repair))
            sys.stdout.flush()
            if apply:
                apply_repair(project, repair)
            outcome = (
                f"Changed {', '.join(map(quoted, repair))}." if apply else "Nothing was changed; --apply writes it."
            )
            say(f"The tests pass with this diff. {outcome}")
