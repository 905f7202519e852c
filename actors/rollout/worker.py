"""Turns tasks into groups of samples. It needs no Ray."""

from collections.abc import Sequence
from dataclasses import dataclass

from repairgym.actors.experience import Experience, Sample
from repairgym.actors.group import Group
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource, Prompt, Sampler, Sampling
from repairgym.envs.chat import Chat
from repairgym.envs.repair import RepairEnv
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


@dataclass(frozen=True)
class Mode:
    env: RepairEnv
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

    def demonstrate(self, shown: Sequence[Demonstration], env: RepairEnv) -> list[Experience]:
        """Each reply, as if it had been sampled."""
        chat = self._chat
        return [Experience(chat.prompt_ids(env.messages(d.task)), (Sample(chat.reply_ids(d.reply)),)) for d in shown]

    def answer(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[str]:
        """The text of each prompt's first sample."""
        return [self._chat.decode(samples[0].token_ids).text for samples in self.sampler.sample(prompts, sampling)]
