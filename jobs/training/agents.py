"""The pool in which a run's agents work, and how its workers reach the policy."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from repairgym.actors import ExecutorConfig, Group, GroupRequest
from repairgym.actors.executor.actor import affinity
from repairgym.actors.executor.agents import AgentWorker
from repairgym.actors.rollout.worker import RolloutWorker
from repairgym.cluster import metrics
from repairgym.cluster.calls import Call, Ref, at_dispatch, await_all
from repairgym.cluster.errors import ActorLost
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pool import Pool
from repairgym.common import InfrastructureError, InputError
from repairgym.envs import Env, EnvConfig, GenerationRequest, Messages, Turn
from repairgym.sandbox import SandboxConfig


@dataclass(frozen=True)
class ActorPolicy:
    """One actor of a pool of samplers, as a `Policy`. An episode keeps to it, for the sake of its prefix cache."""

    actor: Any
    env: EnvConfig
    deadline: float

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int:
        """The actor has the tokenizer, so it is the one that refuses a prompt which is too long."""
        return 0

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

    def __init__(self, config: ExecutorConfig, allocation: Allocation, max_calls: int) -> None:
        calls = max(max_calls // allocation.workers, 2)  # One call's tools run while another's turns are sampled.
        self._sessions_per_call, self._turns = max(config.sessions // calls, 1), itertools.count()
        sandbox = config.model_copy(update={"slots": config.slots or allocation.threads})
        arguments, deadline = (sandbox, allocation.run), config.deadline_seconds
        super().__init__(
            allocation, ReportingAgentWorker, arguments, deadline=deadline, max_concurrency=calls, fatal=(InputError,)
        )

    def roll_out(
        self, requests: Sequence[GroupRequest], env: Env, temperature: float, samplers: Pool
    ) -> list[Future[Ref[Group]]]:
        """Returns a future for each group. A call that is tried again gets a sampler that is alive then."""

        def choose_policy() -> ActorPolicy:
            while not (actors := samplers.living_actors()):
                samplers.wait_until_ready(1)
            return ActorPolicy(actors[next(self._turns) % len(actors)], env.config, samplers.deadline)

        size, groups = max(self._sessions_per_call // len(requests[0].seeds), 1), []
        for part in (requests[start : start + size] for start in range(0, len(requests), size)):
            call = Call(AgentWorker.roll_out, part, env, temperature, at_dispatch(choose_policy))
            groups += self.scatter(call, len(part), affinity(part[0].task))
        return groups
