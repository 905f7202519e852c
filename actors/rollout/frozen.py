"""Models that are not being trained: those under evaluation, teachers and editors. It needs no Ray."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from repairgym.actors.group import Group
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampler, Sampling
from repairgym.actors.rollout.worker import make_sampler
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.envs.editor import Advice, Editing, Editor
from repairgym.envs.endpoint import EndpointPolicy
from repairgym.envs.policy import Messages, Policy, Question, Unfinished
from repairgym.rewards.attempt import Attempt
from repairgym.tasks.errors import InputError
from repairgym.tasks.replies import ReplyFormat
from repairgym.tasks.schema import Record
from repairgym.tasks.storage import local_copy


class FrozenModel(Record):
    model: str
    """A Hugging Face name or folder, or the model's name at `endpoint`."""
    endpoint: str | None = None
    """An OpenAI-compatible API."""
    concurrency: int = Field(default=8, ge=1)
    """Requests to the endpoint at a time."""
    rollout: RolloutConfig = RolloutConfig()
    """Its pool of workers."""

    def open(self, env: EnvConfig) -> Policy:
        if self.endpoint is None:
            return LocalPolicy(anchored(self.model), env, self.rollout)
        return EndpointPolicy(self.endpoint, self.model, env, self.concurrency)

    @model_validator(mode="after")
    def _stays_awake(self) -> Self:
        if self.rollout.sleep:
            raise ValueError("rollout.sleep: only the policy's workers can sleep")
        return self


class _EditorEnv(EnvConfig):
    reply_format: ReplyFormat = "whole"
    """How the editor is asked to write its patch."""
    max_reply_tokens: int = Field(default=1024, ge=1)
    """An edit is cut off here."""

    @model_validator(mode="after")
    def _shows_the_feedback(self) -> Self:
        if self.template is not None and "feedback" not in self.template:
            raise ValueError("template: an editor's must show {{ feedback }}")
        return self


class EditorConfig(FrozenModel, Editing):
    """`model` may also be the name of an `editor` stage."""

    env: _EditorEnv = _EditorEnv()
    """The editor's prompts and replies."""


def anchored(model: str) -> str:
    """A folder as an absolute path, since actors have another working directory. A name is left as it is."""
    path = Path(model).expanduser()
    return str(path.resolve()) if path.is_dir() else model


def split_source(source: str) -> tuple[str, str | None]:
    """The model and its endpoint, from a Hugging Face name or folder, or from NAME@URL."""
    match = re.fullmatch(r"(.+?)@(https?://.+)", source)
    return (match[1], match[2]) if match else (source, None)


def open_here(model: str, endpoint: str | None, concurrency: int, env: EnvConfig, num_loaded: int = 1) -> Policy:
    """For a command without Ray. It takes a GPU if there is one, which `num_loaded` models share."""
    if endpoint is not None:
        return EndpointPolicy(endpoint, model, env, concurrency)
    import torch

    share = RolloutConfig().gpu_memory_share / num_loaded
    return LocalPolicy(
        model, env, RolloutConfig(gpus=int(torch.cuda.is_available()), gpu_memory_share=share, batch_samples=32)
    )


class LocalPolicy:
    """vLLM where it is installed, and otherwise transformers. The weights are loaded when they are first needed."""

    def __init__(self, model: str, env: EnvConfig, config: RolloutConfig) -> None:
        self._model, self._env, self._config, self._chat = model, env, config, Chat(model, env)

    def count_tokens(self, messages: Messages) -> int:
        return self._chat.count_tokens(messages)

    def answer(self, questions: Sequence[Question]) -> Iterator[tuple[int, str]]:
        """Prompts of like length are sampled together, and equal ones share their computation."""
        prompts = [self._chat.prompt_ids(question.messages) for question in questions]
        settings = [(question.temperature, question.top_p) for question in questions]
        order = sorted(range(len(questions)), key=lambda n: (settings[n], len(prompts[n]), prompts[n]))
        for (temperature, top_p), alike in groupby(order, key=settings.__getitem__):
            sampling = Sampling(self._env.max_reply_tokens, temperature, self._chat.stop_ids, top_p)
            while batch := list(islice(alike, self._config.max_samples)):
                seeds = defaultdict(list)
                for number in batch:
                    seeds[prompts[number]].append(questions[number].seed)
                groups = self._sampler.sample([Prompt(ids, tuple(own)) for ids, own in seeds.items()], sampling)
                for number, sample in zip(batch, (sample for group in groups for sample in group), strict=True):
                    text = self._chat.decode(sample.token_ids).text
                    yield number, Unfinished(text) if sample.stop_reason == "length" else text

    def load(self) -> Sampler:
        return self._sampler

    @cached_property
    def _sampler(self) -> Sampler:
        from transformers import AutoConfig

        wanted, folder = self._env.max_prompt_tokens + self._env.max_reply_tokens, local_copy(self._model)
        try:
            context = getattr(AutoConfig.from_pretrained(folder).get_text_config(), "max_position_embeddings", wanted)
            return make_sampler(self._config, ModelSource(folder, min(wanted, context)))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {self._model}: {error}") from None


class FrozenWorker:
    def __init__(self, model: FrozenModel, env: EnvConfig) -> None:
        self._editor = Editor(model.open(env), env)

    def answer(self, questions: Sequence[Question]) -> list[tuple[int, str]]:
        return list(self._editor.policy.answer(questions))

    def answer_if_fits(self, questions: Sequence[Question]) -> list[tuple[int, str]]:
        limit = self._editor.config.max_prompt_tokens
        if (longest := max(self._editor.policy.count_tokens(question.messages) for question in questions)) > limit:
            raise InputError(f"the prompt has {longest} tokens, and max_prompt_tokens is {limit}")
        return self.answer(questions)

    def warm_up(self) -> None:
        if isinstance(policy := self._editor.policy, LocalPolicy):
            policy.load()

    def follow(self, advice: Advice, editing: Editing) -> tuple[Attempt, ...]:
        return self._editor.follow([advice], editing)[0]

    def edit(self, editing: Editing, seeds: Sequence[int], *groups: Group) -> list[Group]:
        """A group's feedbacks share its seed, so that their scores differ by what they say, and less by luck."""
        pairs = zip(groups, seeds, strict=True)
        advice = [Advice(group.task, attempt.text, seed) for group, seed in pairs for attempt in group.attempts]
        distinct = {(each.task.id, each.text, each.seed): each for each in advice}
        followed = dict(zip(distinct, self._editor.follow(list(distinct.values()), editing), strict=True))
        edits = (followed[each.task.id, each.text, each.seed] for each in advice)
        return [replace(g, attempts=tuple(replace(a, edits=next(edits)) for a in g.attempts)) for g in groups]
