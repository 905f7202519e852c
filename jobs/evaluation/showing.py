"""Prints a task's prompt, as `eval` or a recipe would make it."""

from collections.abc import Mapping

from repairgym.common.schema import validating
from repairgym.envs import Chat, CountTokens, Env, EnvConfig, FeedbackEnv, estimate_tokens, repair_env
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.graders import open_grader
from repairgym.jobs.evaluation.preparation import Preparer
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.store import trained_env
from repairgym.sandbox import SandboxConfig
from repairgym.tasks import Task

_PROMPT_TOKENS = 4096


def choose_prompting(
    task: Task, recipe: str | None, model: str | None, settings: Mapping[str, object]
) -> tuple[Env, str | None]:
    """The environment and the model of the recipe, or else as `eval` would choose them. `settings` change either."""
    given = {name: value for name, value in settings.items() if value is not None}
    if recipe is None:
        config = trained_env(model, "edits" if task.repository else "whole", **given)
        if "max_prompt_tokens" not in config.model_fields_set:
            config = config.model_copy(update={"max_prompt_tokens": _PROMPT_TOKENS})
        return repair_env(config), model
    loaded = load_recipe(recipe)
    with validating(recipe):
        config = EnvConfig.model_validate(loaded.env.model_dump() | given)
    return FeedbackEnv(config) if loaded.editor else repair_env(config), model or loaded.model


def show_prompt(task: Task, env: Env, model: str | None, sandbox: SandboxConfig, address: str | None) -> None:
    """Without a model there is no chat template, and tokens are estimated as they are for an endpoint."""
    chat = None if model is None else Chat(model, env.config)
    count: CountTokens = chat.count_tokens if chat else estimate_tokens
    if env.shows_code and task.repository is not None and task.context is None:
        with open_grader(sandbox, [task], address) as grader:
            preparer = Preparer(grader, env, count)
            shown = preparer.ready([task])
        preparer.raise_unless_any(shown)
        preparer.report_hidden_repairs()
        [task] = shown
    messages = env.messages(task)
    print(chat.prompt_text(messages) if chat else "\n\n".join(message["content"] for message in messages))
    fit = "" if env.fits(task, count) else f", which is over the limit of {env.config.max_prompt_tokens}"
    about = "about " if chat is None else ""
    say(f"{task.id}: {about}{count(messages)} tokens{fit}")
