"""Turns tasks into groups of samples. It needs no Ray."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from repairgym.actors.experience import Experience, Sample
from repairgym.actors.group import Group
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampler, Sampling
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.envs.feedback import Env
from repairgym.rewards.attempt import Attempt
from repairgym.tasks.task import Task


@dataclass(frozen=True)
class Request:
    task: Task
    seeds: tuple[int, ...]
    """One for each sample."""


@dataclass(frozen=True)
class Demonstration:
    task: Task
    reply: str
    rejected: str | None = None
    """For DPO, a worse reply."""


@dataclass(frozen=True)
class Mode:
    env: Env
    temperature: float
    mend: bool
    """Whether a diff that parses only once mended is run. Evaluation is strict."""


def make_sampler(config: RolloutConfig, model: ModelSource) -> Sampler:
    if config.uses_vllm:
        from repairgym.actors.rollout.vllm_sampler import VllmSampler

        return VllmSampler(config, model)
    from repairgym.actors.rollout.transformers_sampler import TransformersSampler

    return TransformersSampler(config, model)


class RolloutWorker:
    def __init__(self, sampler: Sampler, chat: Chat) -> None:
        self.sampler, self._chat = sampler, chat

    def roll_out(self, requests: Sequence[Request], mode: Mode) -> list[Group]:
        prompts = [Prompt(self._chat.prompt_ids(mode.env.messages(r.task)), r.seeds) for r in requests]
        sampling = Sampling(mode.env.config.max_reply_tokens, mode.temperature, self._chat.stop_ids)
        groups = []
        for request, prompt, samples in zip(requests, prompts, self.sampler.sample(prompts, sampling), strict=True):
            task = request.task
            decoded = [self._chat.decode(sample.token_ids) for sample in samples]
            attempts = tuple(
                Attempt(
                    task, d.text, mode.env.read(task, d.text, mend=mode.mend), was_cut_off=s.stop_reason == "length"
                )
                for d, s in zip(decoded, samples, strict=True)
            )
            groups.append(Group(task, prompt.token_ids, samples, tuple(d.token_ends for d in decoded), attempts))
        return groups

    def demonstrate(self, shown: Sequence[Demonstration], env: Env, model: str | None = None) -> list[Experience]:
        """Each reply, as if it had been sampled: by `model`, if that is not the policy."""
        chat = self._chat if model is None else _load_chat(model, env.config.model_dump_json())
        return [
            Experience(
                chat.prompt_ids(env.messages(each.task)),
                tuple(Sample(chat.reply_ids(text)) for text in (each.reply, each.rejected) if text is not None),
            )
            for each in shown
        ]


@lru_cache(maxsize=1)
def _load_chat(model: str, env_json: str) -> Chat:
    return Chat(model, EnvConfig.model_validate_json(env_json))
