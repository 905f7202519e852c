"""Starts the workers of a run side by side, and prepares its tasks and stages."""

from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from typing import Any

from repairgym.actors import FrozenModel, Scorer, resolve_model_path
from repairgym.actors.episodes.actor import EpisodePool
from repairgym.actors.executor.actor import ExecutorPool
from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.rollout.actor import CALLS_PER_WORKER, RolloutPool
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.actors.scorer.actor import scorer_pool
from repairgym.actors.weight_sync import WeightSync, choose_transfer
from repairgym.cluster.placement import Reservation
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call
from repairgym.cluster.pools.elastic import Scaler
from repairgym.cluster.pools.pool import Pool
from repairgym.cluster.pools.worker import START_SECONDS
from repairgym.common import InputError, is_remote, local_copy
from repairgym.envs import GREEDY, AgentEnv, Chat, Env, EnvConfig, FeedbackEnv, RepairEnv, hinted, repair_env
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.advisers import adviser_env
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.recipes.stages import BASE, OwnModelStage, RlStage, StageConfig
from repairgym.jobs.resources.drivers import check_cluster_drivers
from repairgym.jobs.resources.sizes import check_model
from repairgym.jobs.store import PROMPTING_FILE, RunFolder, read_json
from repairgym.jobs.store.run_log import RunLog
from repairgym.jobs.training.inputs.data import TrainingData
from repairgym.jobs.training.inputs.task_sets import TaskSets, complete_task_sets, store_task_sets
from repairgym.jobs.training.inputs.upcoming import prepare_ahead
from repairgym.jobs.training.stages import candidates, demonstrations, editor, policy, reward_models, samples
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.jobs.training.workers import FrozenRole, WorkerGroups
from repairgym.rewards import ModelCard
from repairgym.sandbox import Requirements
from repairgym.tasks.making.check import BY_EXIT_STATUS, is_judged_by_exit_status

_RUNNERS: dict[str, type[StageRunner[Any]]] = {
    BASE: policy.BaselineRunner,
    "demonstrations": demonstrations.DemonstrationsRunner,
    "candidates": candidates.CandidatesRunner,
    "samples": samples.SamplesRunner,
    "editor": editor.EditorRunner,
    "sequence_reward": reward_models.SequenceRewardRunner,
    "line_reward": reward_models.LineRewardRunner,
    "sft": policy.SftRunner,
    "dpo": policy.DpoRunner,
    "ppo": policy.RlRunner,
    "grpo": policy.RlRunner,
    "rllib": policy.RllibRunner,
}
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
) -> list[StageRunner[Any]]:
    """Returns a runner for each pending stage, after checking what could fail in it. The workers end with `stack`.

    Pulling images may take hours, so a run with GPUs prepares its environments before it reserves them.
    """
    env = repair_env(recipe.env) if recipe.editor is None else FeedbackEnv(recipe.env)
    needs, data = Requirements.of(sets.all, with_repositories=False), None
    max_tokens = recipe.env.max_prompt_tokens + recipe.env.max_reply_tokens
    check_policy = partial(check_model, max_tokens=max_tokens, is_trained=True, context_tokens=recipe.context_tokens)
    has_gpus = any(share.gpus for share in plan.values())

    @cache
    def chat_of(model: str) -> Chat:
        chat = Chat(model, recipe.env)
        chat.check_template_kwargs()
        return chat

    def settle_tasks(executor: ExecutorPool) -> TrainingData:
        complete = _complete_and_describe(sets, recipe, executor)
        chat = chat_of(recipe.model or _scratch_model(recipe, env, complete, folder))
        store_task_sets(complete, folder)
        return TrainingData(complete, env, chat, recipe.seed, executor, folder)

    if has_gpus:
        check_cluster_drivers()
    with ExitStack() as early:
        if has_gpus and any(task.has_environment for task in sets.all):
            executor = early.enter_context(closing(ExecutorPool(recipe.executor, plan["executor"], needs)))
            if recipe.model:
                check_policy(recipe.model)
            executor.wait_until_ready(1)
            data = settle_tasks(executor)
            early.callback(data.store)
            prepare_ahead(pending, recipe, data, folder)
            # These executors may hold cores that the GPU roles need. On nodes of their own they stay while we wait,
            # so that an autoscaler does not take those nodes away, with their images.
            if not plan["executor"].dedicated:
                early.close()
        reservation = stack.enter_context(closing(Reservation(plan)))
        reservation.wait()
    if has_gpus and recipe.cluster.wait_seconds:  # Its nodes may only now have come.
        check_cluster_drivers()
    plan = reservation.plan
    executor = stack.enter_context(closing(ExecutorPool(recipe.executor, plan["executor"], needs)))
    scorer = stack.enter_context(closing(scorer_pool(recipe.scorer, plan["scorer"])))
    learner = stack.enter_context(closing(LearnerGroup(recipe.learner, plan["learner"], recipe.context_tokens)))
    calls = max(recipe.executor.sessions, 2) if recipe.has_agent or env.may_block else CALLS_PER_WORKER
    episodes = stack.enter_context(closing(EpisodePool(recipe.executor, plan["episode"], calls, executor.locality)))

    def frozen_role(role: str, own: Env) -> FrozenRole:
        return stack.enter_context(closing(FrozenRole(plan[role], own, recipe.is_synchronous)))

    def start_rollout(model: str) -> RolloutPool:
        chat, config = chat_of(model), check_policy(model)
        source = ModelSource(
            model,
            max_tokens,
            has_weights=False,
            lora=recipe.learner.lora,
            transfer=choose_transfer(recipe.rollout, plan["rollout"], plan["learner"]),
            num_stages=sum(stage.output == "policy" for stage in recipe.stages),
            context_tokens=recipe.context_tokens,
        )
        pool = RolloutPool(recipe.rollout, plan["rollout"], config, source, chat, recipe.is_synchronous)
        return stack.enter_context(closing(pool))

    rollout = start_rollout(recipe.model) if recipe.model else None  # A new model's tokenizer must wait for the tasks.
    scaler.follow(executor)
    executor.wait_until_ready(1)
    scorer.wait_until_ready()
    for own in filter(None, map(recipe.named_stages.get, pending)):
        _check_stage(own, recipe, scorer, learner)
    if recipe.editor is not None and recipe.editor.endpoint is None and recipe.editor_stage is None:
        _check_editor(resolve_model_path(recipe.editor.model), recipe.editor.env)

    data = data or settle_tasks(executor)
    data.use(executor)
    stack.callback(data.store)
    rollout = rollout or start_rollout(folder.where(folder.model_of(BASE)))
    editor_role = frozen_role("editor", repair_env(recipe.editor.env)) if recipe.editor else None
    adviser = frozen_role("adviser", _checked_adviser_env(recipe.adviser, recipe.env)) if recipe.adviser else None
    weights = WeightSync(
        learner, rollout, max((s.objective.max_logprob_gap for s in recipe.rl_stages), default=_GROSS_GAP)
    )
    frozen = adviser, editor_role, recipe.editor or GREEDY
    workers = WorkerGroups(episodes, rollout, executor, scorer, learner, weights, plan, *frozen)
    runners = []
    for name in pending:
        stage = recipe.named_stages.get(name)
        runners.append(_RUNNERS[stage.kind if stage else BASE](name, stage, recipe, data, workers, folder, log))
        runners[-1].check()
    learner.wait_until_ready(START_SECONDS)
    if not is_remote(folder.location) and not learner.can_see(folder.marker):
        raise InputError(f"the learner's nodes cannot see {folder.path}; run_dir needs a shared disk or object storage")
    rollout.wait_until_ready()
    if adviser and recipe.adviser:
        adviser.start(recipe.adviser.resolved)
    return runners


def _complete_and_describe(sets: TaskSets, recipe: Recipe, executor: ExecutorPool) -> TaskSets:
    sets = complete_task_sets(sets, recipe.tasks, executor, for_agent=recipe.has_agent)
    validation = f", {len(sets.validation)} for validation" if sets.validation else ""
    say(f"Tasks: {len(sets.train)} to train on, {len(sets.held_out)} held out{validation}")
    if num_weak := sum(map(is_judged_by_exit_status, sets.train)):
        say(f"Warning: a policy can pass {num_weak} training tasks by exiting early. For each, {BY_EXIT_STATUS}")
    return sets


def _check_stage(stage: StageConfig, recipe: Recipe, scorer: Pool, learner: LearnerGroup) -> None:
    """Raises for a mistake in the stage's settings. It is called before the tasks are prepared, which is slow."""
    if isinstance(stage, OwnModelStage) and stage.model is not None:
        check_model(stage.model, recipe.env.max_reply_tokens, is_trained=True, context_tokens=recipe.context_tokens)
    # Every reward is loaded but the learned ones, whose models earlier stages may have yet to train.
    scorer.broadcast(Call(Scorer.prepare, [each for each in stage.scored_by if not each.models]))
    for role, source in stage.reward_models:
        if source not in recipe.named_stages:
            ModelCard.read(Path(local_copy(source, weights=False)), f"{role}_reward")
    if isinstance(stage, RlStage) and stage.objective.has_users_code:
        learner.wait_until_ready(START_SECONDS)
        learner.ranks.try_plugins(stage.objective, stage.group_size)


def _checked_adviser_env(adviser: FrozenModel, agent_env: EnvConfig) -> Env:
    env = adviser_env(None if adviser.endpoint else adviser.resolved.model, agent_env)
    if adviser.endpoint is None:
        check_model(adviser.resolved.model, env.config.max_prompt_tokens + env.config.max_reply_tokens)
    return env


def _check_editor(model: str, env: EnvConfig) -> None:
    check_model(model, env.max_prompt_tokens + env.max_reply_tokens)
    trained = read_json(Path(local_copy(model, weights=False), PROMPTING_FILE)) or {}
    ours = {"agent": None} | env.prompting
    if changed := next((key for key, value in ours.items() if trained.get(key, value) != value), None):
        raise InputError(f"{model} was trained with {changed}={trained[changed]!r}; set editor.env.{changed} to that")


def _scratch_model(recipe: Recipe, env: Env, sets: TaskSets, folder: RunFolder) -> str:
    from repairgym.jobs.training.inputs.scratch import create_model

    assert recipe.scratch is not None
    if folder.result(BASE) is None:
        tasks = sets.train[:_TOKENIZER_TASKS]
        texts = [message["content"] for task in tasks for message in env.messages(task)]
        texts += filter(None, map(env.demonstration, tasks))
        if isinstance(env, AgentEnv):
            texts += [text for task in tasks for text in env.typical_texts(task)]
        if recipe.editor is not None:
            editing = RepairEnv(recipe.editor.env)
            with_feedback = (hinted(task, feedback.text) for task in tasks for feedback in task.feedback)
            texts += [message["content"] for task in with_feedback for message in editing.messages(task)]
            texts += filter(None, map(editing.demonstration, tasks))
        create_model(recipe.scratch, texts, recipe.seed, folder.model_of(BASE), has_tags=recipe.has_agent)
        folder.push()
    return folder.where(folder.model_of(BASE))
