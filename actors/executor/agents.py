"""Runs agents' episodes beside their sessions, with a policy that is elsewhere. It needs no Ray."""

from collections.abc import Sequence
from itertools import islice

from repairgym.actors.group import Group
from repairgym.actors.rollout.worker import GroupRequest
from repairgym.common import InfrastructureError, InputError
from repairgym.envs import AgentEnv, Editing, Env, EpisodeRequest, Messages, Policy, Turn, in_order, run_episodes
from repairgym.envs.episodes import DROPPED, replay
from repairgym.envs.feedback.advice import FeedbackModel, follow_feedback
from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.tasks import Submission, Task


class AgentWorker:
    """Owns the sessions of the episodes that it runs, so a call needs no state from an earlier one."""

    def __init__(self, config: SandboxConfig) -> None:
        self._sandbox = LocalGrader(config)

    def roll_out(self, requests: Sequence[GroupRequest], env: Env, temperature: float, policy: Policy) -> list[Group]:
        """An episode whose session keeps dying is left out of its group. If none is left, the call fails."""
        starts = [EpisodeRequest(each.task, seed, temperature) for each in requests for seed in each.seeds]
        episodes = iter(in_order(run_episodes(env.in_sandbox(self._sandbox), starts, policy, may_drop=True)))
        groups = []
        for request in requests:
            kept = tuple(each for each in islice(episodes, len(request.seeds)) if each.ending != DROPPED)
            if not kept:
                raise InfrastructureError(f"every session of task {request.task.id} died, again and again")
            if not kept[0].turns:
                raise InputError(f"the first prompt of task {request.task.id} is over env.max_prompt_tokens")
            groups.append(Group(request.task, kept))
        return groups

    def follow_feedback(
        self,
        requests: Sequence[GroupRequest],
        temperature: float,
        model: FeedbackModel,
        env: Env,
        agent: Policy,
        editing: Editing,
    ) -> list[Group]:
        """Groups of feedback on an agent's work, each with the diffs that the agent went on to make."""
        starts = [[EpisodeRequest(each.task, seed, temperature) for seed in each.seeds] for each in requests]
        groups = follow_feedback(starts, model, env.in_sandbox(self._sandbox), agent, editing)
        return [Group(request.task, episodes) for request, episodes in zip(requests, groups, strict=True)]

    def rehearse(self, task: Task, env: AgentEnv, replies: Sequence[str] | None) -> tuple[str, Messages]:
        """Plays these replies, or else the reference's script, in a session. Returns a status and the transcript."""
        if not (replies := replies or env.script(task, task.sources(self._sandbox.tree_of(task)))):
            return "no_reference", []
        episode = replay(env.in_sandbox(self._sandbox), EpisodeRequest(task), list(map(Turn, replies)))
        if episode.ending != "done" and "submit" in env.settings.tools:
            return "unfinished", []
        [verdict] = self._sandbox.grade([Submission(task, episode.attempt.reply.patch, detail="status")])
        return verdict.or_raise(task).status, episode.transcript

    def close(self) -> None:
        self._sandbox.close()
