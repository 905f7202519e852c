"""A feedback model that speaks between an agent's turns, whenever the agent has seen its tests fail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from repairgym.envs.env import Draft, Env
from repairgym.envs.episodes import Episode, EpisodeRequest, run_episodes
from repairgym.envs.feedback.editor import Editing
from repairgym.envs.feedback.env import FeedbackEnv
from repairgym.envs.policy import Policy, in_order
from repairgym.envs.prompts.context import with_context
from repairgym.tasks import Task, read_diff
from repairgym.tasks.patches.patch import is_text


@dataclass(frozen=True)
class FeedbackModel:
    """A policy that writes feedback. As the adviser of `run_episodes`, it writes greedily on each draft."""

    policy: Policy
    env: FeedbackEnv

    def __call__(self, drafts: Mapping[int, Draft]) -> dict[int, str]:
        shown = {index: task for index, draft in drafts.items() if (task := self.view(draft))}
        episodes = in_order(run_episodes(self.env, list(map(EpisodeRequest, shown.values())), self.policy))
        return {index: episode.attempt.text for index, episode in zip(shown, episodes, strict=True)}

    def view(self, draft: Draft) -> Task | None:
        """The task with its code as the agent has left it, or None if no prompt for that fits.

        If the code is too long, the failure and the diff choose the passages to show. They are not shown themselves.
        """
        files = {**draft.task.files, **read_diff(draft.diff).apply(draft.sources)}
        kept = {path: text for path, text in files.items() if text is not None and is_text(path + text)}
        task = draft.task.model_copy(
            update={"files": kept, "context": None, "reference": None, "reference_patch": None}
        )
        if task.repository is not None or not self._fits(task):
            tree = {path: text for path, text in draft.sources.items() if path not in files}
            task = with_context(task, tree, "bm25", self._fits, f"{task.description}\n{draft.failure}\n{draft.diff}")
        return task if self._fits(task) else None

    def _fits(self, task: Task) -> bool:
        return self.env.fits(task, self.policy.count_tokens)


def follow_feedback(
    groups: Sequence[Sequence[EpisodeRequest]], model: FeedbackModel, env: Env, agent: Policy, editing: Editing
) -> list[tuple[Episode, ...]]:
    """Samples a group of feedback for each task, and gives each attempt what the agent then achieves as its `edits`.

    The agent first works alone. All of a group's feedback is on its first draft that failed the tests, and for each the
    agent goes on from that turn. If there is no such draft, the feedback is on the task, and the agent never hears it.
    """
    starts = [EpisodeRequest(first.task, first.seed, editing.temperature, editing.top_p) for first, *_ in groups]
    drafts: dict[int, Draft] = {}

    def keep_first(new: Mapping[int, Draft]) -> dict[int, str]:
        drafts.update({index: draft for index, draft in new.items() if index not in drafts})
        return {}

    alone = in_order(run_episodes(env, starts, agent, adviser=keep_first))
    shown = {index: task for index, draft in drafts.items() if (task := model.view(draft))}
    owners = [index for index, group in enumerate(groups) for _ in group]
    requests = [replace(each, task=shown.get(at, each.task)) for at, group in enumerate(groups) for each in group]
    feedback = list(zip(owners, in_order(run_episodes(model.env, requests, model.policy)), strict=True))

    heard = dict.fromkeys((at, episode.attempt.text) for at, episode in feedback if at in shown)
    branches = [(at, text, number) for at, text in heard for number in range(editing.edits)]
    resumed = [
        replace(starts[at], seed=starts[at].seed + number, opening=alone[at].turns[: drafts[at].num_turns])
        for at, _, number in branches
    ]

    def speak_once(new: Mapping[int, Draft]) -> dict[int, str]:
        return {at: branches[at][1] for at, draft in new.items() if draft.num_turns == len(resumed[at].opening)}

    outcomes = dict(zip(branches, in_order(run_episodes(env, resumed, agent, adviser=speak_once)), strict=True))

    def with_edits(at: int, episode: Episode) -> Episode:
        own = (outcomes.get((at, episode.attempt.text, number), alone[at]) for number in range(editing.edits))
        edits = tuple(outcome.attempt for outcome in own)
        return replace(episode, attempt=replace(episode.attempt, task=starts[at].task, edits=edits))

    return [tuple(with_edits(at, episode) for at, episode in feedback if at == own) for own in range(len(groups))]
