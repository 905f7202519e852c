"""Registers the environments with Gymnasium: `gymnasium.make("repairgym.jobs.gym:RepairGym/Repair-v0", tasks=...)`."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium

from repairgym.actors import open_policy, split_source
from repairgym.envs import Editing, Editor, Env, EnvConfig, FeedbackEnv, estimate_tokens, repair_env
from repairgym.envs.adapters.gym import BatchedEnv, TextEnv, TextVectorEnv
from repairgym.jobs.evaluation.preparation import Preparer
from repairgym.jobs.store import trained_env
from repairgym.rewards import CreditRule, check_rule
from repairgym.sandbox import LocalGrader, Requirements, SandboxConfig
from repairgym.tasks import load_tasks

Settings = Mapping[str, Any] | None
_CONCURRENCY, _EDITOR_TOKENS = 8, {"max_prompt_tokens": 4096, "max_reply_tokens": 1024}


def _repair(
    tasks: str | Path,
    env: Settings = None,
    sandbox: Settings = None,
    partial_credit: float = 1.0,
    credit_for: CreditRule = "fixed",
) -> BatchedEnv:
    return _batched(tasks, repair_env(EnvConfig.model_validate(env or {})), sandbox, partial_credit, credit_for)


def _feedback(
    tasks: str | Path,
    editor: str | Path,
    env: Settings = None,
    editor_env: Settings = None,
    editing: Settings = None,
    sandbox: Settings = None,
    partial_credit: float = 1.0,
    credit_for: CreditRule = "fixed",
) -> BatchedEnv:
    config = trained_env(str(editor), **{**_EDITOR_TOKENS, **(editor_env or {})})
    model = Editor(open_policy(*split_source(str(editor)), _CONCURRENCY, config), config)
    sampling = Editing.model_validate(editing or {})
    batched = _batched(tasks, FeedbackEnv(EnvConfig.model_validate(env or {})), sandbox, partial_credit, credit_for)
    return replace(batched, edit=partial(model.edit, editing=sampling))


def _batched(source: str | Path, env: Env, sandbox: Settings, partial_credit: float, rule: CreditRule) -> BatchedEnv:
    rule = check_rule(rule)
    tasks, config = load_tasks(source), SandboxConfig.model_validate(sandbox or {})
    with ExitStack() as stack:
        grader = stack.enter_context(LocalGrader(config))
        grader.check(Requirements.of(tasks))
        preparer = Preparer(grader, env, estimate_tokens)
        tasks = preparer.with_code(tasks, "tasks")
        preparer.raise_unless_any(tasks)
        preparer.report_hidden_repairs()
        close = stack.pop_all().close
        return BatchedEnv(
            tasks, env.in_sandbox(grader), grader, partial_credit=partial_credit, credit_for=rule, close=close
        )


def _register(name: str, make: Callable[..., BatchedEnv]) -> None:
    def single(**settings: Any) -> TextEnv:
        return TextEnv(make(**settings))

    def vector(**settings: Any) -> TextVectorEnv:
        num_envs = settings.pop("num_envs")
        return TextVectorEnv(make(**settings), num_envs)

    gymnasium.register(f"RepairGym/{name}-v0", entry_point=single, vector_entry_point=vector)


_register("Repair", _repair)
_register("Feedback", _feedback)
