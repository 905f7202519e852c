"""Makes the learner's experience, from graded episodes or from stored text. It needs no Ray."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, compress, pairwise
from typing import NamedTuple

import numpy as np

from repairgym.actors.experience import Experience, Trajectory
from repairgym.actors.group import Group, GroupSummary, SampleReport
from repairgym.actors.scorer.teacher import SelfTeacher
from repairgym.common import InputError, as_input_error
from repairgym.envs import Chat, Env, Episode, Messages, Turn
from repairgym.envs.agents.agent import AGENT_ENDINGS
from repairgym.rewards import Credit, Ranking, Reward, RewardConfig, Score, leak_of
from repairgym.rewards.credit import credit_turns, placed_credits, token_credit
from repairgym.tasks import Task


@dataclass(frozen=True)
class Demonstration:
    """A reply for the policy to imitate."""

    task: Task
    reply: str
    rejected: str | None = None
    """For DPO, a worse reply."""
    transcript: Messages | None = None
    """For an agent, in place of `reply`: all the messages after our prompt. An external agent's has its own prompt."""

    def turns(self, env: Env, chat: Chat) -> list[Turn]:
        """The transcript, in the tokens that the policy would have read and sampled."""
        is_external = env.config.agent is not None and env.config.agent.external is not None
        return chat.turns_of([] if is_external else env.messages(self.task), self.transcript or [])


class Scored(NamedTuple):
    """A scored group. Each part becomes an object of its own, so that the driver fetches only what it needs."""

    experience: Experience
    summary: GroupSummary
    reports: tuple[SampleReport, ...]


class Scorer:
    """Computes rewards, and keeps each reward model that it has loaded."""

    def __init__(self, device: str = "cpu") -> None:
        self._device = device
        self._rewards: dict[RewardConfig, Reward] = {}

    def prepare(self, configs: Sequence[RewardConfig]) -> None:
        for config in configs:
            if config not in self._rewards:
                self._rewards[config] = config.make(self._device)

    def score(
        self,
        group: Group,
        configs: Sequence[RewardConfig],
        mask_unfinished: bool = False,
        mask_cut_off: bool = False,
        teacher: SelfTeacher | None = None,
    ) -> Scored:
        """Computes a graded group's rewards. An episode that is masked is reported, but not trained on."""
        self.prepare(configs)
        if len({episode.prompt_ids for episode in group.episodes}) > 1:
            raise InputError(f"the episodes of task {group.task.id} begin with different prompts, but must share one")
        scores = {config: self._rewards[config](group.attempts) for config in configs}
        scored = [
            _apply_scores(episode, {config: own[number] for config, own in scores.items()})
            for number, episode in enumerate(group.episodes)
        ]
        trajectories, reports = zip(*scored, strict=True)
        if teacher is not None:
            prompts = (None if ids is None else np.array(ids, np.int32) for ids in teacher.prompts(group))
            pairs = zip(trajectories, prompts, strict=True)
            trajectories = tuple(replace(each, teacher_prompt_ids=ids) for each, ids in pairs)
        is_kept = (
            not (mask_unfinished and each.ending != "done") and not (mask_cut_off and each.attempt.was_cut_off)
            for each in group.episodes
        )
        experience = Experience.of(group.episodes[0].prompt_ids, list(compress(trajectories, is_kept)))
        figures = tuple(map(_metrics_of, reports))
        void_reason = next(filter(None, (report.verdict.void_reason for report in reports)), None)
        return Scored(experience, GroupSummary(group.task.id, experience.size, figures, void_reason), reports)

    def tokenize(self, shown: Sequence[Demonstration], env: Env, load_chat: Callable[[], Chat]) -> list[Experience]:
        """Encodes each demonstration as if the policy had sampled it."""
        chat, experiences = load_chat(), []
        for each in shown:
            if each.transcript is not None:
                turns = each.turns(env, chat)
                experiences.append(Experience.of(turns[0].observation_ids, [Trajectory.of(turns)]))
                continue
            replies = [chat.reply_ids(text) for text in (each.reply, each.rejected) if text is not None]
            trajectories = [Trajectory.of([Turn("", action_ids=ids)]) for ids in replies]
            experiences.append(Experience.of(chat.prompt_ids(env.messages(each.task)), trajectories))
        return experiences

    def encode(self, rankings: Sequence[Ranking], model: str) -> list[Experience]:
        """Encodes a reward model's training data. Each text gets a closing token, which carries its target."""
        from repairgym.rewards.models.reward_model import load_encoder

        experiences = []
        for ranking in rankings:
            start, *texts = load_encoder(model)([ranking.preamble, *ranking.texts])
            pairs = zip(texts, ranking.targets, strict=True)
            trajectories = [Trajectory.of([Turn("", action_ids=(*ids, 0))], [target]) for ids, target in pairs]
            experiences.append(Experience.of(start, trajectories))
        return experiences

    def rank(self, ranking: Ranking, folder: str) -> list[float]:
        """A saved reward model's score of each text."""
        from repairgym.rewards.models.reward_model import load_reward_model

        return load_reward_model(folder, self._device).score(ranking.preamble, ranking.texts)


def _apply_scores(episode: Episode, scores: dict[RewardConfig, Score]) -> tuple[Trajectory, SampleReport]:
    attempt, (*earlier, last) = episode.attempt, episode.turns
    # An agent's credit goes to whole turns, so its places are counted in the episode's action tokens.
    turns = list(pairwise(accumulate((len(turn.action_ids) for turn in episode.turns), initial=0)))
    ends = last.token_ends if attempt.authors is None else range(1, turns[-1][1] + 1)
    totals = np.zeros((2, len(ends)))  # The rewards, and the bonuses.
    parts: dict[str, float] = {}
    credits: list[Credit] = []
    for config, score in scores.items():
        with as_input_error(f"the reward {config.label}, on task {attempt.task.id}", ValueError):
            placed = config.weight * token_credit(credit_turns(score, attempt.authors, turns), ends)
        totals += placed
        parts[config.label] = float(placed[0].sum())
        credits += placed_credits(score, config.weight)
    trajectory = Trajectory.of(episode.turns, *totals)
    sampling = (trajectory.num_actions, last.stop_reason, next(iter(episode.turns[0].versions), 0))
    report = SampleReport(attempt.text, attempt.reply.form, attempt.verdict, parts, *sampling, credits=tuple(credits))
    if attempt.edits:
        report = replace(report, edit=attempt.edits[0].text, leak=leak_of(attempt))
    if attempt.authors is not None:
        by_turn = tuple((float(totals[0, start:end].sum()), float(totals[1, start])) for start, end in turns)
        report = replace(report, ending=episode.ending, transcript=episode.transcript, turn_credits=by_turn)
        return trajectory, replace(report, tool_uses=dict(attempt.tool_uses))
    return trajectory, replace(report, earlier_replies=tuple(turn.text for turn in earlier) or None)


def _metrics_of(report: SampleReport) -> dict[str, float]:
    """One episode's metrics. The metrics of a step are the means of these."""
    verdict, figures = report.verdict, dict[str, float]()
    if report.leak is not None:
        figures["leak"] = report.leak
    if verdict.status != "not_run":
        figures |= {"pass_rate": verdict.status == "passed", "void": verdict.void_reason is not None}
    figures |= {"reward": sum(report.rewards.values()), **{f"reward/{k}": v for k, v in report.rewards.items()}}
    figures |= {"well_formed": report.form == "valid", "cut_off": report.stop_reason == "length"}
    figures |= {"reply_tokens": report.num_tokens, "turns": 1 + len(report.earlier_replies or ())}
    if report.transcript is not None:
        figures["turns"] = sum(message["role"] == "assistant" for message in report.transcript)
        figures |= {f"ending/{ending}": report.ending == ending for ending in AGENT_ENDINGS}
        figures |= {f"tool/{name}": count for name, count in (report.tool_uses or {}).items()}
    return figures
