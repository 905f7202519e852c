"""Turns a judged group into experience for the learner and a report for the driver. It needs no Ray."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from repairgym.actors.experience import Experience, Sample
from repairgym.actors.group import Group, GroupReport, SampleReport
from repairgym.rewards.attempt import Attempt, Credit, Reward
from repairgym.rewards.credit import placed_credits, token_bonuses, token_rewards
from repairgym.rewards.examples import Ranking
from repairgym.rewards.leak import leak_of
from repairgym.rewards.registry import RewardConfig, make_reward
from repairgym.tasks.errors import InputError


class Scorer:
    def __init__(self, device: str = "cpu") -> None:
        self._device = device
        self._rewards: dict[RewardConfig, Reward] = {}

    def prepare(self, configs: Sequence[RewardConfig]) -> None:
        for config in configs:
            if config not in self._rewards:
                self._rewards[config] = make_reward(config, self._device)

    def score(self, group: Group, configs: Sequence[RewardConfig]) -> tuple[Experience, GroupReport]:
        self.prepare(configs)
        totals = [np.zeros(len(sample.token_ids)) for sample in group.samples]
        bonuses = [np.zeros(len(sample.token_ids)) for sample in group.samples]
        parts: list[dict[str, float]] = [{} for _ in group.samples]
        credits: list[list[Credit]] = [[] for _ in group.samples]
        for config in configs:
            scores = self._rewards[config](group.attempts)
            for number, (score, token_ends) in enumerate(zip(scores, group.token_ends, strict=True)):
                try:
                    rewards = config.weight * token_rewards(score, token_ends)
                except ValueError as error:
                    raise InputError(f"the reward {config.label}, on task {group.task.id}: {error}") from None
                totals[number] += rewards
                bonuses[number] += config.weight * token_bonuses(score, token_ends)
                parts[number][config.label] = float(rewards.sum())
                credits[number] += placed_credits(score, config.weight)
        reports = tuple(map(_report, group.attempts, group.samples, parts, credits))
        given = _plain(bonuses) if any(own.any() for own in bonuses) else ()
        experience = Experience(group.prompt_ids, group.samples, _plain(totals), given)
        return experience, GroupReport(group.task.id, reports)

    def encode(self, rankings: Sequence[Ranking], model: str) -> list[Experience]:
        """A reward model's training data. Each text gets a closing token, which carries its target."""
        from repairgym.rewards.reward_model import load_encoder

        experiences = []
        for ranking in rankings:
            start, *rows = load_encoder(model)([ranking.preamble, *ranking.texts])
            targets = tuple((*[0.0] * len(row), target) for row, target in zip(rows, ranking.targets, strict=True))
            experiences.append(Experience(start, tuple(Sample((*row, 0)) for row in rows), targets))
        return experiences

    def rank(self, ranking: Ranking, folder: str) -> list[float]:
        """A saved reward model's score of each text."""
        from repairgym.rewards.reward_model import load_reward_model

        return load_reward_model(folder, self._device).score(ranking.preamble, ranking.texts)


def _report(attempt: Attempt, sample: Sample, rewards: dict[str, float], credits: list[Credit]) -> SampleReport:
    sampling = (len(sample.token_ids), sample.stop_reason, sample.policy_version)
    report = SampleReport(attempt.text, attempt.reply.form, attempt.verdict, rewards, *sampling, credits=tuple(credits))
    return replace(report, edit=attempt.edits[0].text, leak=leak_of(attempt)) if attempt.edits else report


def _plain(arrays: Sequence[NDArray[np.float64]]) -> tuple[tuple[float, ...], ...]:
    return tuple(tuple(array.tolist()) for array in arrays)
