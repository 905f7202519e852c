"""Models that are not being trained: those under evaluation, teachers, editors and advisers. It needs no Ray."""

import re
import threading
from functools import cache
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.engines import make_sampler
from repairgym.actors.rollout.policy import LocalPolicy
from repairgym.actors.rollout.sampler import ModelSource, Sampler
from repairgym.cluster.imports import quick_imports
from repairgym.common import as_input_error, local_copy
from repairgym.common.schema import Record
from repairgym.envs import Chat, Editing, EnvConfig
from repairgym.envs.endpoint import EndpointPolicy
from repairgym.envs.policy import Policy
from repairgym.tasks import ReplyFormat


class FrozenModel(Record):
    """Where a model that is not trained runs: in a pool of workers, or behind an endpoint."""

    model: str
    """A Hugging Face name or folder, or the model's name at `endpoint`."""
    endpoint: str | None = None
    """The URL of an OpenAI-compatible API."""
    concurrency: int = Field(default=8, ge=1)
    """How many requests are sent to the endpoint at a time."""
    rollout: RolloutConfig = RolloutConfig()
    """The pool of workers that runs the model, if there is no endpoint."""

    @property
    def resolved(self) -> Self:
        """The same model, named so that any actor finds it."""
        return self if self.endpoint else self.model_copy(update={"model": resolve_model_path(self.model)})

    def open(self, env: EnvConfig) -> Policy:
        if self.endpoint is None:
            return _local_policy(resolve_model_path(self.model), env, self.rollout)
        return EndpointPolicy(self.endpoint, self.model, env, self.concurrency)

    @model_validator(mode="after")
    def _stays_awake(self) -> Self:
        if self.rollout.sleep:
            raise ValueError("rollout.sleep: only the policy's workers can sleep")
        return self


class _EditorEnv(EnvConfig):
    """How the editor is prompted."""

    reply_format: ReplyFormat = "whole"
    """How the editor is asked to write its patch."""
    max_reply_tokens: int = Field(default=1024, ge=1)
    """An edit is cut off here."""

    @model_validator(mode="after")
    def _shows_the_feedback(self) -> Self:
        if self.entry_point is not None:
            raise ValueError("entry_point: an editor has no custom environment")
        if self.agent is not None and not self.agent.hears_feedback:
            raise ValueError("agent: feedback follows a call of the tool `test`, so an editor needs that tool")
        if self.agent is None and self.template is not None and "feedback" not in self.template:
            raise ValueError("template: an editor's must show {{ feedback }}")
        return self


class EditorConfig(FrozenModel, Editing):
    """The editor that turns the policy's feedback into patches. `model` may also name an `editor` stage."""

    env: _EditorEnv = _EditorEnv()
    """The editor's prompts and replies."""


def resolve_model_path(model: str) -> str:
    """Makes a folder absolute, since actors have another working directory. A model's name is left as it is."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() else model


def split_source(source: str) -> tuple[str, str | None]:
    """The model and its endpoint, from a Hugging Face name or folder, or from NAME@URL."""
    match = re.fullmatch(r"(.+?)@(https?://.+)", source)
    return (match[1], match[2]) if match else (source, None)


def open_policy(model: str, endpoint: str | None, concurrency: int, env: EnvConfig, num_loaded: int = 1) -> Policy:
    """Opens a model for a command without Ray. It takes any GPU, which `num_loaded` models share."""
    if endpoint is not None:
        return EndpointPolicy(endpoint, model, env, concurrency)
    with quick_imports():
        import torch

        share = RolloutConfig().gpu_memory_share / num_loaded
        config = RolloutConfig(gpus=int(torch.cuda.is_available()), gpu_memory_share=share, batch_samples=32)
        return _local_policy(model, env, config)


def _local_policy(model: str, env: EnvConfig, config: RolloutConfig) -> LocalPolicy:
    lock = threading.Lock()

    def load_once() -> Sampler:
        with lock:
            return load_sampler()

    @cache
    def load_sampler() -> Sampler:
        from transformers import AutoConfig

        wanted, folder = env.max_prompt_tokens + env.max_reply_tokens, local_copy(model)
        with as_input_error(f"cannot load the model {model}", OSError, ValueError):
            context = getattr(AutoConfig.from_pretrained(folder).get_text_config(), "max_position_embeddings", wanted)
            return make_sampler(config, ModelSource(folder, min(wanted, context)))

    return LocalPolicy(Chat(model, env), load_once, env.max_reply_tokens, config.max_samples, not config.uses_vllm)
