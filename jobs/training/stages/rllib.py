"""Trains a small policy with RLlib's PPO, in the driver. It shares no sampler and no loss with our learner."""

import contextlib
import logging
import time
import uuid
from pathlib import Path
from typing import Any

import gymnasium
import transformers
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from repairgym.actors.models import extend_context
from repairgym.common import local_copy
from repairgym.envs import Editing
from repairgym.envs.gym import BatchedEnv, TextVectorEnv
from repairgym.envs.rllib import LanguageModule, TokenVectorEnv
from repairgym.jobs.console import progress
from repairgym.jobs.recipes.stages import RllibStage
from repairgym.jobs.training.data import TrainingData
from repairgym.jobs.training.scratch import save_model
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.rewards.tokenizer import load_tokenizer

_LOGGED = {"policy_loss": "policy_loss", "vf_loss": "value_loss"}


def train_with_rllib(runner: StageRunner[RllibStage]) -> dict[str, Any]:
    """Trains and saves the model. It keeps no checkpoint, so a stage that is stopped starts again."""
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, stage, data, model = runner.name, runner.stage, runner.data, local_copy(runner.start_model)
    editing, env_id = (runner.start_editor(), runner.recipe.editor or Editing()), f"tokens-{uuid.uuid4().hex}"
    credit: dict[str, Any] = {"partial_credit": stage.partial_credit, "credit_for": stage.credit_for}
    env = BatchedEnv(data.ready(data.trainable, runner.name), data.env, runner.workers.executor, *editing, **credit)
    gymnasium.register(env_id, vector_entry_point=lambda **size: TokenVectorEnv(TextVectorEnv(env, **size), data.chat))
    config = transformers.AutoConfig.from_pretrained(model)
    extend_context(config, runner.recipe.context_tokens)
    algorithm, began = _configure(stage, data, env_id, model, config).build_algo(), time.monotonic()
    try:
        runner.log.begin(name, 0)
        with progress(name, stage.steps) as advance:
            for step in range(1, stage.steps + 1):
                result = algorithm.train()
                metrics = {ours: float(result["learners"]["default_policy"][own]) for own, ours in _LOGGED.items()}
                metrics |= {"reward": float(result["env_runners"]["episode_return_mean"])}
                advance(runner.log.step(name, step, metrics | {"step_seconds": result["time_this_iter_s"]}))
        runner.folder.remove(folder := runner.folder.model_of(name))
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
    return {"step": stage.steps, "train_seconds": time.monotonic() - began}


def _configure(stage: RllibStage, data: TrainingData, env_id: str, model: str, config: Any) -> Any:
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
        .debugging(seed=data.seed, log_level="ERROR", log_sys_usage=False)
    )
