"""The pool in which a run's agents work, and how its workers reach the policy."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from repairgym.actors import EditorConfig, ExecutorConfig, Group, GroupRequest
from repairgym.actors.executor.actor import affinity
from repairgym.actors.executor.agents import AgentWorker
from repairgym.actors.rollout.actor import RolloutPool
from repairgym.actors.rollout.worker import RolloutWorker
from repairgym.cluster import metrics
from repairgym.cluster.errors import ActorLost
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call, Ref, Shared, at_dispatch, await_all
from repairgym.cluster.pools.locality import Locality
from repairgym.cluster.pools.pool import Pool
from repairgym.common import InfrastructureError, InputError
from repairgym.envs import (
    GREEDY,
    AgentEnv,
    Chat,
    Env,
    EnvConfig,
    FeedbackEnv,
    FeedbackModel,
    GenerationRequest,
    Messages,
    Turn,
)
from repairgym.sandbox import SandboxConfig


@dataclass(frozen=True)
class ActorPolicy:
    """One actor of a pool of samplers, as a `Policy`. An episode keeps to it, for the sake of its prefix cache."""

    actor: Any
    env: EnvConfig
    deadline: float
    load_chat: Callable[[], Chat] | None = None

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int:
        """Without a tokenizer here, it is the actor that refuses a prompt which is too long."""
        return self.load_chat().count_tokens(messages, history) if self.load_chat else 0

    def generate(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Turn]]:
        call = Call(RolloutWorker.take_turns, list(requests), self.env)
        reply = self.actor.call.remote(call.method, None, *call.arguments)
        try:
            [(_, turns)] = await_all([reply], self.deadline, "the policy's next turn")
        except ActorLost as error:  # The pool would take this for the loss of the agents' own worker.
            raise InfrastructureError(str(error)) from None
        return enumerate(turns)


class ReportingAgentWorker(AgentWorker):
    """An agents' worker that reports its open sessions to Ray's metrics."""

    def __init__(self, config: SandboxConfig, run: str) -> None:
        super().__init__(config)
        metrics.report(lambda: metrics.gauge("sessions", self._sandbox.num_sessions, run=run))


class AgentPool(Pool):
    """Workers that hold sessions. They are apart from the executors, so that episodes cannot starve grading."""

    def __init__(self, config: ExecutorConfig, allocation: Allocation, max_calls: int, locality: Locality) -> None:
        calls = max(max_calls // allocation.workers, 2)  # One call's tools run while another's turns are sampled.
        self._sessions_per_call = max(config.sessions // calls, 1)
        self._turns: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._chat: Shared[Chat] | None = None
        sandbox = config.model_copy(update={"slots": config.slots or allocation.threads})
        arguments, deadline = (sandbox, allocation.run), config.deadline_seconds
        super().__init__(
            allocation,
            ReportingAgentWorker,
            arguments,
            deadline=deadline,
            max_concurrency=calls,
            fatal=(InputError,),
            locality=locality,
        )

    def roll_out(
        self, requests: Sequence[GroupRequest], env: Env, temperature: float, samplers: Pool
    ) -> list[Future[Ref[Group]]]:
        """Returns a future for each group. A call that is tried again gets a sampler that is alive then."""
        policy = at_dispatch(lambda: self._choose_policy(samplers, env.config))
        return self._scatter_groups(requests, lambda part: Call(AgentWorker.roll_out, part, env, temperature, policy))

    def follow_feedback(
        self,
        requests: Sequence[GroupRequest],
        env: FeedbackEnv,
        temperature: float,
        samplers: RolloutPool,
        editor: EditorConfig,
        editors: Pool,
    ) -> list[Future[Ref[Group]]]:
        """As `roll_out`, where the policy writes feedback and the agent is the frozen editor."""
        self._chat = chat = self._chat or Shared(samplers.chat)
        model = at_dispatch(lambda: FeedbackModel(self._choose_policy(samplers, env.config, chat), env))
        agent = at_dispatch(lambda: self._choose_policy(editors, editor.env))
        acting = (temperature, model, AgentEnv(editor.env), agent, editor if temperature else GREEDY)
        return self._scatter_groups(requests, lambda part: Call(AgentWorker.follow_feedback, part, *acting))

    def _choose_policy(self, samplers: Pool, env: EnvConfig, chat: Shared[Chat] | None = None) -> ActorPolicy:
        while not (actors := samplers.living_actors()):
            samplers.wait_until_ready(1)
        turn = next(self._turns[samplers.allocation.role])
        return ActorPolicy(actors[turn % len(actors)], env, samplers.deadline, chat)

    def _scatter_groups(
        self, requests: Sequence[GroupRequest], call: Callable[[Sequence[GroupRequest]], Call[list[Group]]]
    ) -> list[Future[Ref[Group]]]:
        """Divides the groups among calls. Those of one call have their images on the same nodes."""
        size, by_nodes = max(self._sessions_per_call // len(requests[0].seeds), 1), defaultdict(list)
        for number, request in enumerate(requests):
            by_nodes[self.locality.nodes_of(affinity(request.task))].append(number)
        groups: dict[int, Future[Ref[Group]]] = {}
        for numbers in (own[start : start + size] for own in by_nodes.values() for start in range(0, len(own), size)):
            part = [requests[number] for number in numbers]
            groups |= zip(numbers, self.scatter(call(part), len(part), affinity(part[0].task)), strict=True)
        return [groups[number] for number in range(len(requests))]
