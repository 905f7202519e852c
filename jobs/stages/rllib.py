"""Trains a small policy with RLlib's PPO, in the driver. It shares no sampler and no loss with our learner."""

import contextlib
import logging
import time
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import transformers
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from repairgym.envs.gym import Game, TextVectorEnv
from repairgym.envs.rllib import LanguageModule, TokenVectorEnv
from repairgym.jobs.console import progress
from repairgym.jobs.scratch import save_model
from repairgym.jobs.stages.kinds import RllibStage
from repairgym.jobs.stages.run import Run
from repairgym.rewards.tokenizer import load_tokenizer
from repairgym.tasks.storage import local_copy

_LOGGED = {"policy_loss": "policy_loss", "vf_loss": "value_loss"}


def train_with_rllib(run: Run, name: str, stage: RllibStage) -> dict[str, Any]:
    """It keeps no checkpoint: a stage that is stopped begins again."""
    logging.getLogger("ray.rllib").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = local_copy(run.model_of(run.recipe.parent_of(name)))
    game, env_id = _game(run, stage), f"tokens-{uuid.uuid4().hex}"
    gymnasium.register(env_id, vector_entry_point=lambda **size: TokenVectorEnv(TextVectorEnv(game, **size), run.chat))
    algorithm, began = _configure(run, stage, env_id, model).build_algo(), time.monotonic()
    try:
        run.log.begin(name, 0)
        with progress(name, stage.steps) as advance:
            for step in range(1, stage.steps + 1):
                result = algorithm.train()
                metrics = {ours: float(result["learners"]["default_policy"][own]) for own, ours in _LOGGED.items()}
                metrics |= {"reward": float(result["env_runners"]["episode_return_mean"])}
                advance(run.log.step(name, step, metrics | {"step_seconds": result["time_this_iter_s"]}, ()))
        run.folder.remove(folder := run.folder.model_of(name))
        network = algorithm.get_module().network
        network.generation_config = transformers.GenerationConfig(eos_token_id=list(run.chat.stop_ids))
        save_model(network, load_tokenizer(model), folder)
        run.folder.push()
    finally:
        algorithm.stop()
        with contextlib.suppress(OSError):  # RLlib makes an empty folder in the user's home.
            Path(algorithm.logdir).rmdir()
            Path(algorithm.logdir).parent.rmdir()
        del gymnasium.registry[env_id]
    return {"step": stage.steps, "train_seconds": time.monotonic() - began}


def _game(run: Run, stage: RllibStage) -> Game:
    credit = {"partial_credit": stage.partial_credit, "credit_for": stage.credit_for}
    game = Game(run.trainable, run.env, run.roles.executor, **credit)  # type: ignore[arg-type]
    return game if (config := run.recipe.editor) is None else replace(game, editor=run.start_editor(), editing=config)


def _configure(run: Run, stage: RllibStage, env_id: str, model: str) -> Any:
    module = {"model": model, "temperature": stage.temperature, "stop_ids": run.chat.stop_ids}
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
        .debugging(seed=run.recipe.seed, log_level="ERROR", log_sys_usage=False)
    )
