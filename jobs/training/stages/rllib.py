"""Trains a small policy with RLlib's PPO, in the driver. It shares no sampler and no loss with our learner."""

import contextlib
import logging
import uuid
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import torch
import transformers
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core import COMPONENT_LEARNER_GROUP
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from repairgym.actors.models import extend_context
from repairgym.common import local_copy, writable
from repairgym.envs.adapters.gym import BatchedEnv, TextVectorEnv
from repairgym.envs.adapters.rllib import LanguageModule, TokenVectorEnv
from repairgym.jobs.console import progress, say
from repairgym.jobs.recipes.stages import RllibStage
from repairgym.jobs.training.inputs.data import TrainingData
from repairgym.jobs.training.inputs.scratch import save_model
from repairgym.jobs.training.interrupts import deferred_interrupt
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.jobs.training.state import TrainState
from repairgym.rewards.loading.tokenizer import load_tokenizer
from repairgym.rewards.loading.transformers_setup import set_up_transformers

_LOGGED = {"policy_loss": "policy_loss", "vf_loss": "value_loss"}
_STATE_FILE = "rllib_learner.pt"


def train_with_rllib(runner: StageRunner[RllibStage]) -> dict[str, Any]:
    """Trains the model, from the stage's checkpoint if it has one, and saves it."""
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)
    set_up_transformers(on_gpu=False)
    name, stage, data, model = runner.name, runner.stage, runner.data, local_copy(runner.start_model)
    env_id, workers = f"tokens-{uuid.uuid4().hex}", runner.workers
    edit = partial(workers.edit, editing=workers.editing) if runner.recipe.editor else None
    credit: dict[str, Any] = {"partial_credit": stage.partial_credit, "credit_for": stage.credit_for}
    env = BatchedEnv(data.ready(data.trainable, name), data.env, workers.executor, edit, **credit)
    gymnasium.register(env_id, vector_entry_point=lambda **size: TokenVectorEnv(TextVectorEnv(env, **size), data.chat))
    config = transformers.AutoConfig.from_pretrained(model)
    extend_context(config, runner.recipe.context_tokens)
    checkpoint = runner.folder.checkpoint(name)
    state = TrainState(**checkpoint[1]) if checkpoint else TrainState()
    # A resumed stage has another seed, so that it does not draw the first steps' tasks again.
    algorithm = _configure(stage, data, env_id, model, config, data.seed + state.step).build_algo()
    try:
        if checkpoint:
            saved = Path(local_copy(runner.folder.where(checkpoint[0])), _STATE_FILE)
            algorithm.set_state(torch.load(saved, weights_only=False))
            say(f"{name}: resuming after step {state.step}")
        _take_steps(runner, algorithm, state)
        folder = runner.folder.model_of(name)
        runner.folder.remove(folder)
        network = algorithm.get_module().network
        network.generation_config = transformers.GenerationConfig(eos_token_id=list(data.chat.stop_ids))
        save_model(network, load_tokenizer(model), folder)
        runner.folder.push()
    finally:
        algorithm.stop()
        with contextlib.suppress(OSError):  # RLlib makes an empty folder in the user's home.
            Path(algorithm.logdir).rmdir()
            Path(algorithm.logdir).parent.rmdir()
        del gymnasium.registry[env_id]
    return {"step": state.step, "train_seconds": state.train_seconds}


def _take_steps(runner: StageRunner[RllibStage], algorithm: Any, state: TrainState) -> None:
    name, stage = runner.name, runner.stage
    runner.log.begin(name, state.step)
    with progress(name, stage.steps, state.step) as advance, deferred_interrupt() as interrupted:
        while state.step < stage.steps:
            result = algorithm.train()
            state.step += 1
            state.train_seconds += result["time_this_iter_s"]
            metrics = {ours: float(result["learners"]["default_policy"][own]) for own, ours in _LOGGED.items()}
            metrics |= {"reward": float(result["env_runners"]["episode_return_mean"])}
            advance(runner.log.step(name, state.step, metrics | {"step_seconds": result["time_this_iter_s"]}))
            must_stop = interrupted()
            if must_stop or state.step == stage.steps or state.step % stage.checkpoint_every == 0:
                with runner.folder.new_checkpoint(name, state.step, asdict(state)) as where, writable(where) as folder:
                    torch.save(algorithm.get_state(components=COMPONENT_LEARNER_GROUP), folder / _STATE_FILE)
            if must_stop:
                break


def _configure(stage: RllibStage, data: TrainingData, env_id: str, model: str, config: Any, seed: int) -> Any:
    module = {"model": model, "config": config, "temperature": stage.temperature, "stop_ids": data.chat.stop_ids}
    size = stage.batch_tasks
    return (
        PPOConfig()
        .environment(env_id, disable_env_checking=True, normalize_actions=False)
        .env_runners(num_env_runners=0, num_envs_per_env_runner=size, gym_env_vectorize_mode="vector_entry_point")
        .rl_module(rl_module_spec=RLModuleSpec(LanguageModule, model_config=module))
        .training(
            lr=stage.lr,
            train_batch_size_per_learner=size,
            minibatch_size=None,
            num_epochs=stage.epochs,
            clip_param=stage.clip,
            vf_loss_coeff=stage.value_coefficient,
            use_kl_loss=False,
            grad_clip=1.0,
        )
        .reporting(metrics_num_episodes_for_smoothing=size)
        .debugging(seed=seed, log_level="ERROR", log_sys_usage=False)
    )
