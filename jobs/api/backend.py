"""The worker pools that do the work of the API's routes."""

import asyncio
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, TypeVar

from repairgym.actors import Executor, GroupRequest
from repairgym.actors.episodes.actor import EpisodePool, connected
from repairgym.actors.episodes.worker import EpisodeWorker, Player, Setup
from repairgym.actors.executor.actor import ExecutorPool, affinity, scaler_for
from repairgym.actors.executor.sessions import SessionHost
from repairgym.actors.rollout.actor import FrozenActor, TurnPool, frozen_pool
from repairgym.actors.rollout.worker import RolloutWorker
from repairgym.actors.scorer.actor import scorer_pool
from repairgym.cluster.placement import Reservation
from repairgym.cluster.plan import Allocation, make_plan, node_resources
from repairgym.cluster.pools.calls import Call, Ref, fetch
from repairgym.cluster.pools.pool import Pool
from repairgym.common import InfrastructureError, InputError, local_copy
from repairgym.common.schema import suggest
from repairgym.envs import Env, Episode, FeedbackEnv, repair_env
from repairgym.envs.slots import Slots
from repairgym.jobs.api.config import ServiceConfig
from repairgym.jobs.store import trained_env
from repairgym.rewards import CreditRule, ModelCard, needs_unrepaired, verdict_reward
from repairgym.sandbox import Requirements
from repairgym.tasks import AssertTests, Detail, Limits, Patch, StdioTests, Submission, Task, Verdict, load_tasks

RUN_NAME = "serve"
T = TypeVar("T")


class Backend:
    """Owns the pools. It raises InputError for a bad request, and any other error where a retry may work."""

    def __init__(self, config: ServiceConfig) -> None:
        self.config = config
        self._tasks = {task.id: task for task in load_tasks(config.tasks)} if config.tasks else {}
        self.envs = {role: _env_of(role, config) for role in config.models}
        has_agent = any(env.config.agent for env in self.envs.values())
        episodes = [config.executor.episode_demand(has_agent, 1)] if self.envs else []
        folders = {"sequence_reward": config.sequence_reward, "line_reward": config.line_reward}
        self.cards = {k: ModelCard.read(Path(local_copy(f, weights=False)), k) for k, f in folders.items() if f}
        plan = make_plan([*config.demands, *episodes], node_resources(), RUN_NAME, config.wait_seconds)
        with ExitStack() as stack:
            reservation = stack.enter_context(closing(Reservation(plan)))
            reservation.wait()
            plan = reservation.plan
            executors = ExecutorPool(config.executor, plan["executor"], Requirements.of(self._tasks.values()))
            self._pools: dict[str, Pool] = {"executor": stack.enter_context(closing(executors))}
            stack.enter_context(closing(scaler_for(config.executor, RUN_NAME))).follow(executors)
            self._models: dict[str, tuple[TurnPool, Slots]] = {}
            for role, model in config.models.items():
                served = frozen_pool(model, self.envs[role].config, plan[role])
                self._pools[role] = stack.enter_context(closing(served))
                self._models[role] = served, _slots_of(served)
            if self.envs:
                players = EpisodePool(config.executor, plan["episode"], config.executor.sessions, executors.locality)
                self._pools["episode"] = stack.enter_context(closing(players))
            if config.max_sessions:
                self._pools["session"] = stack.enter_context(closing(_session_pool(config, plan["session"])))
            if self.cards:
                self._pools["scorer"] = stack.enter_context(closing(scorer_pool(config.scorer, plan["scorer"])))
            for role, pool in self._pools.items():
                pool.wait_until_ready(1)
                if role in config.models:
                    pool.broadcast(Call(FrozenActor.warm_up))
            self.close = stack.pop_all().close

    def check_health(self) -> None:
        for pool in self._pools.values():
            if pool.failure is not None:
                raise pool.failure

    def pool(self, role: str) -> Pool:
        return self._pools[role]

    def require(self, role: str) -> None:
        if role not in self._pools:
            option = {"repair": "--model", "feedback": "--feedback-model", "scorer": "--sequence-reward"}
            raise InputError(f"this server has no {role} model; start it with {option.get(role, f'--{role}')}")

    def task(self, given: Task | str) -> Task:
        """Looks up one of the server's tasks by id, or checks a request's own task against the server's limits."""
        if isinstance(given, str):
            if given not in self._tasks:
                hint = suggest(given, list(self._tasks)[:1000]) if self._tasks else "it was started without --tasks"
                raise InputError(f"the server has no task {given[:100]!r}; {hint}")
            return self._tasks[given]
        if given.repository is not None or given.image is not None:
            raise InputError("a request's task may have no `repository` or `image`; give such tasks to `serve --tasks`")
        if isinstance(given.tests, StdioTests | AssertTests) and len(given.tests.cases) > self.config.max_tests:
            raise InputError(f"tests.cases: the server runs at most {self.config.max_tests}")
        return given.model_copy(update={"limits": self._bounded_limits(given.limits)})

    async def call(self, role: str, call: Call[T], timeout: float | None = None, near: Hashable = None) -> T:
        """Runs a call in a pool, with `near` as its affinity. It is given up if still queued after `timeout`."""
        return await self._result(role, self._pools[role].submit(call, near), timeout)

    async def _result(self, role: str, queued: Future[Ref[T]], timeout: float | None = None) -> T:
        pool = self._pools[role]
        future = asyncio.wrap_future(queued)
        try:
            await asyncio.wait([future], timeout=timeout)
            if not future.done() and pool.withdraw(queued):
                raise InfrastructureError(f"no {role} was free within {timeout:g} s")
            return await asyncio.to_thread(fetch, await asyncio.shield(future))
        except asyncio.CancelledError:  # The client has gone.
            pool.withdraw(queued)
            raise

    async def play(self, role: str, request: GroupRequest, temperature: float, top_p: float = 1) -> Sequence[Episode]:
        """Runs episodes of one task with the role's model. One whose prompt is too long has no turns.

        A call that has begun cannot be withdrawn, so a request waits here until the model has room for it.
        """
        model, slots = self._models[role]
        setup = Setup(Player(model, self.envs[role]), temperature, top_p)
        call = Call(EpisodeWorker.transcribe, [request], connected(setup))
        with ExitStack() as stack:
            granted = stack.enter_context(slots.claim(min(len(request.seeds), model.direct_calls)))
            await asyncio.wait([asyncio.wrap_future(granted)])
            queued = self._pools["episode"].submit(call, affinity(request.task) if setup.has_agent else None)
            claim = stack.pop_all()
        queued.add_done_callback(lambda _: claim.close())  # The call may outlast its client.
        [group] = await self._result("episode", queued)
        return group.episodes

    async def count_prompt(self, role: str, task: Task) -> int:
        env = self.envs[role]
        return await self.call(role, Call(RolloutWorker.count_tokens, env.messages(task)))

    async def grade(self, task: Task, *patches: Patch, wait: bool = False, detail: Detail = "tests") -> list[Verdict]:
        """Tests the patches. With `wait` the queue has no deadline, so that a model's work is not thrown away."""
        max_tests = None if self._tasks.get(task.id) is task else self.config.max_tests
        call = Call(Executor.grade, [Submission(task, patch, max_tests=max_tests, detail=detail) for patch in patches])
        verdicts = await self.call("executor", call, None if wait else self.config.queue_seconds, affinity(task))
        if refused := next((verdict for verdict in verdicts if verdict.is_input_error), None):
            raise InputError(refused.message)
        return [verdict.or_raise(task) for verdict in verdicts]

    async def credit(self, task: Task, verdict: Verdict, credit_for: CreditRule) -> float:
        """A verdict's reward with full partial credit. The unrepaired code is tested too, if the rule needs that."""
        is_needed = needs_unrepaired(task, verdict, credit_for)
        unrepaired = await self.grade(task, Patch(), wait=True) if is_needed else []
        return verdict_reward(task, verdict, 1, credit_for, *unrepaired)

    def _bounded_limits(self, limits: Limits) -> Limits:
        """Refuses a limit that was set above the server's, and lowers one that was left at a higher default."""
        asked, ours = limits.resolved.model_dump(), self.config.limits.resolved.model_dump()
        for name, value in limits.model_dump(exclude_defaults=True).items():
            if value > ours[name]:
                raise InputError(f"limits.{name}: the server allows at most {ours[name]:g}")
        return Limits.model_validate({name: min(asked[name], ours[name]) for name in asked})


def _env_of(role: str, config: ServiceConfig) -> Env:
    """Each model is prompted as it was in training, within the server's limits."""
    settings: dict[str, Any] = {
        "max_prompt_tokens": config.max_prompt_tokens,
        "max_reply_tokens": config.max_reply_tokens,
    }
    if role == "repair":
        settings |= {
            "agent": config.agent and config.agent.model_dump(exclude_unset=True),
            "max_turns": config.max_turns,
        }
    model = config.models[role]
    env = trained_env(None if model.endpoint else model.model, "whole", **settings)
    if role != "repair" and env.agent is not None:
        raise InputError(f"the {role} model must answer in one reply, but {model.model} was trained as an agent")
    return FeedbackEnv(env) if role == "feedback" else repair_env(env)


def _slots_of(model: TurnPool) -> Slots:
    """A slot for each sample that the model takes at once. In lock step, one call runs and another is ready."""
    return Slots(model.allocation.workers * max(model.direct_calls, 2))


def _session_pool(config: ServiceConfig, allocation: Allocation) -> Pool:
    sandbox = config.executor.model_copy(update={"sessions": config.max_sessions, "slots": config.max_sessions})
    deadline, calls = config.executor.deadline_seconds, config.max_sessions + 1
    return Pool(allocation, SessionHost, (sandbox,), deadline=deadline, max_concurrency=calls, fatal=(InputError,))
