"""Starts the roles of a run, side by side."""

from contextlib import ExitStack, closing
from pathlib import Path

from repairgym.actors.executor.actor import ExecutorPool
from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.rollout.actor import RolloutPool, choose_transfer
from repairgym.actors.rollout.frozen import anchored
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.actors.scorer.actor import scorer_pool
from repairgym.cluster.calls import Call
from repairgym.cluster.elastic import Scaler
from repairgym.cluster.placement import Reservation
from repairgym.cluster.plan import Allocation
from repairgym.cluster.worker import START_SECONDS
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.envs.feedback import hinted
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.console import say
from repairgym.jobs.editors import Editors
from repairgym.jobs.folders import read_json
from repairgym.jobs.prompting import add_context
from repairgym.jobs.recipe import BASE, Recipe
from repairgym.jobs.resources.sizes import read_config
from repairgym.jobs.roles import Roles
from repairgym.jobs.run_folder import PROMPTING_FILE, RunFolder
from repairgym.jobs.run_log import RunLog
from repairgym.jobs.stages.dispatch import check_stage
from repairgym.jobs.stages.kinds import EditorStage, RewardModelStage, RlStage, ScoredStage
from repairgym.jobs.stages.run import Run, env_of
from repairgym.jobs.task_sets import TaskSets, complete_task_sets, store_task_sets
from repairgym.rewards.model_card import ModelCard
from repairgym.rewards.registry import LearnedReward
from repairgym.sandbox.environments import Environments
from repairgym.sandbox.requirements import Requirements
from repairgym.tasks.errors import InputError
from repairgym.tasks.shortcuts import BY_EXIT_STATUS, is_judged_by_exit_status
from repairgym.tasks.storage import is_remote, local_copy

_TOKENIZER_TASKS = 2000
_GROSS_GAP = 0.3
"""Without an RL stage a recipe has no `max_logprob_gap`, so only what rounding cannot explain stops it."""


def start_run(
    recipe: Recipe,
    pending: list[str],
    sets: TaskSets,
    plan: dict[str, Allocation],
    scaler: Scaler,
    folder: RunFolder,
    log: RunLog,
    stack: ExitStack,
) -> Run:
    """The roles end when `stack` does. What could fail in a later stage is tried now."""
    stages = [stage for name, stage in recipe.named_stages.items() if name in pending]
    reservation = stack.enter_context(closing(Reservation(plan)))
    reservation.wait()
    plan = reservation.plan
    executor = stack.enter_context(closing(ExecutorPool(recipe.executor, plan["executor"], Requirements.of(sets.all))))
    scorer = stack.enter_context(closing(scorer_pool(recipe.scorer, plan["scorer"])))
    learner = stack.enter_context(closing(LearnerGroup(recipe.learner, plan["learner"])))
    max_tokens = recipe.env.max_prompt_tokens + recipe.env.max_reply_tokens

    def start_rollout(model: str) -> RolloutPool:
        chat, config = Chat(model, recipe.env), _model_config(model, max_tokens, is_trained=True)
        chat.check_template_kwargs()
        transfer = choose_transfer(recipe.rollout, plan["rollout"], plan["learner"])
        source = ModelSource(model, max_tokens, has_weights=False, lora=recipe.learner.lora, transfer=transfer)
        max_gap = max((s.max_logprob_gap for s in recipe.stages if isinstance(s, RlStage)), default=_GROSS_GAP)
        return stack.enter_context(closing(RolloutPool(recipe.rollout, plan["rollout"], config, source, chat, max_gap)))

    rollout = start_rollout(recipe.model) if recipe.model else None  # A new model's tokenizer must wait for the tasks.
    scaler.follow(executor)
    executor.wait_until_ready(1)
    scorer.wait_until_ready()
    rewards = [reward for stage in stages if isinstance(stage, ScoredStage) for reward in stage.rewards]
    scorer.broadcast(Call("prepare", ([reward for reward in rewards if not isinstance(reward, LearnedReward)],)))
    for role, source in (each for r in rewards if isinstance(r, LearnedReward) for each in r.models.items()):
        if source not in recipe.named_stages:
            ModelCard.read(Path(local_copy(source, weights=False)), f"{role}_reward")
    for stage in stages:
        if isinstance(stage, RewardModelStage | EditorStage) and stage.model is not None:
            _model_config(stage.model, recipe.env.max_reply_tokens, is_trained=True)
    if recipe.editor is not None and recipe.editor.endpoint is None and recipe.editor_stage is None:
        _check_editor(anchored(recipe.editor.model), recipe.editor.env)

    sets = complete_task_sets(sets, recipe.tasks, executor)
    say(f"Tasks: {len(sets.train)} to train on, {len(sets.held_out)} held out")
    if num_weak := sum(map(is_judged_by_exit_status, sets.train)):
        say(f"Warning: a policy can pass {num_weak} training tasks by exiting early. For each, {BY_EXIT_STATUS}")
    model = recipe.model or _scratch_model(recipe, sets, folder)
    rollout = rollout or start_rollout(model)
    chat, env, environments = rollout.chat, env_of(recipe), Environments(recipe.executor)
    sets = sets.map(lambda tasks: add_context(tasks, env, chat.count_tokens, environments))
    store_task_sets(sets, folder)
    editors = stack.enter_context(closing(Editors(recipe.editor, plan["editor"]))) if recipe.editor else None
    roles = Roles(rollout, executor, scorer, learner, recipe.rollout.max_samples, editors)
    run = Run(recipe, model, sets, chat, roles, folder, log, plan)
    for name in pending:
        check_stage(run, name)
    learner.wait_until_ready(START_SECONDS)
    if not is_remote(folder.location) and not learner.can_see(folder.marker):
        raise InputError(f"the learner's nodes cannot see {folder.path}; run_dir needs a shared disk or object storage")
    rollout.wait_until_ready()
    return run


def _check_editor(model: str, env: EnvConfig) -> None:
    _model_config(model, env.max_prompt_tokens + env.max_reply_tokens)
    trained = read_json(Path(local_copy(model, weights=False), PROMPTING_FILE)) or {}
    if changed := next((key for key, value in env.prompting.items() if trained.get(key, value) != value), None):
        raise InputError(f"{model} was trained with {changed}={trained[changed]!r}; set editor.env.{changed} to that")


def _scratch_model(recipe: Recipe, sets: TaskSets, folder: RunFolder) -> str:
    from repairgym.jobs.scratch import create_model

    assert recipe.scratch is not None
    if folder.result(BASE) is None:
        env, tasks = env_of(recipe), sets.train[:_TOKENIZER_TASKS]
        texts = [message["content"] for task in tasks for message in env.messages(task)]
        texts += [env.demonstration(task) for task in tasks if env.can_demonstrate(task)]
        if recipe.editor is not None:
            editor = RepairEnv(recipe.editor.env)
            texts += [
                m["content"] for task in tasks for f in task.feedback for m in editor.messages(hinted(task, f.text))
            ]
            texts += [editor.demonstration(task) for task in tasks if editor.can_demonstrate(task)]
        create_model(recipe.scratch, texts, recipe.seed, folder.model_of(BASE))
        folder.push()
    return folder.where(folder.model_of(BASE))


def _model_config(model: str, max_tokens: int, *, is_trained: bool = False) -> str:
    from repairgym.actors.models import quantization_of

    config = read_config(model)
    if is_trained and (method := quantization_of(config)) not in (None, "mxfp4"):
        raise InputError(
            f"{model} is quantised by {method}, and cannot be trained. Use the model that it was made from; "
            "learner.lora.quantization=nf4 holds that in 4 bits"
        )
    if max_tokens > (context := getattr(config.get_text_config(), "max_position_embeddings", max_tokens)):
        raise InputError(f"max_prompt_tokens and max_reply_tokens add up to {max_tokens}; {model} takes {context}")
    return str(config.to_json_string(use_diff=False))
