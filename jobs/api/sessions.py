"""The routes under /v1/sessions, with which a client's own agent works on a task's code."""

import asyncio
import secrets
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from fastapi import APIRouter, HTTPException
from pydantic import Field

from repairgym.actors.executor.sessions import SessionHost
from repairgym.cluster.errors import ActorLost
from repairgym.cluster.pools.calls import Call, await_all
from repairgym.common import InfrastructureError, InputError
from repairgym.common.schema import Record
from repairgym.jobs.api.backend import Backend
from repairgym.jobs.api.gate import ThreadedRoute
from repairgym.jobs.api.routes import Json, TaskRequest
from repairgym.tasks import Task

T = TypeVar("T")


class CommandRequest(Record):
    """A shell command for a session."""

    command: str
    stdin: str = ""
    seconds: float | None = Field(default=None, gt=0)
    """A time limit below the server's."""


@dataclass
class _Held:
    """An open session: its worker, the lock that keeps its calls in order, and the timer that closes it."""

    actor: Any
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    expiry: asyncio.TimerHandle | None = None


class SessionTable:
    """Knows each session's worker, and closes those that stay idle. Only the event loop uses it."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._held = backend, dict[str, _Held]()

    async def open(self, task: Task) -> str:
        config = self._backend.config
        if not (actors := await asyncio.to_thread(self._backend.pool("session").living_actors)):
            raise InfrastructureError("no worker for sessions is running yet")
        if len(self._held) >= config.max_sessions:
            raise InfrastructureError(f"all {config.max_sessions} sessions are in use")
        loads, name = Counter(held.actor for held in self._held.values()), secrets.token_hex(16)
        self._held[name] = _Held(min(actors, key=loads.__getitem__))
        try:
            await self._send(name, Call(SessionHost.open, name, task, config.session))
        except Exception:
            self.end(name)
            raise
        return name

    async def call(self, name: str, call: Call[T]) -> T:
        """A session that has died cannot be tried again, so that is answered with 410, and not with 504."""
        try:
            return await self._send(name, call)
        except (InfrastructureError, ActorLost) as error:
            self.end(name)
            raise HTTPException(410, f"the session has died, through no fault of its commands: {error}") from None

    def end(self, name: str) -> None:
        if (held := self._held.pop(name, None)) is not None:
            held.actor.call.remote(SessionHost.end.__name__, None, name)

    async def _send(self, name: str, call: Call[T]) -> T:
        """It goes on if the client leaves, so that calls never overlap and an abandoned session still expires."""
        return await asyncio.shield(self._send_in_turn(name, call))

    async def _send_in_turn(self, name: str, call: Call[T]) -> T:
        async with self._find(name).lock:
            held, config = self._find(name), self._backend.config
            if held.expiry is not None:
                held.expiry.cancel()
            try:
                reply = held.actor.call.remote(call.method, None, *call.arguments)
                arrival = asyncio.wrap_future(reply.future())
                arrival.add_done_callback(lambda done: done.exception())  # It is raised below, as the actor raised it.
                await asyncio.wait([arrival], timeout=config.executor.deadline_seconds)
                result: T = (await asyncio.to_thread(await_all, [reply], 1, "a session's worker"))[0][1]
                return result
            finally:
                held.expiry = asyncio.get_running_loop().call_later(config.session_idle_seconds, self.end, name)

    def _find(self, name: str) -> _Held:
        if name not in self._held:
            raise HTTPException(404, "there is no such session; it may have been closed, or have expired")
        return self._held[name]


def session_routes(backend: Backend) -> APIRouter:
    router, table = APIRouter(prefix="/v1/sessions", route_class=ThreadedRoute), SessionTable(backend)

    @router.post("")
    async def open_session(request: TaskRequest) -> Json:
        """Opens a sandboxed working copy of the task's code, which keeps its files between commands."""
        if not backend.config.max_sessions:
            raise InputError("this server has no sessions; start it with max_sessions=N")
        return {"session": await table.open(request.find(backend))}

    @router.post("/{session}/run")
    async def run(session: str, request: CommandRequest) -> Json:
        """Runs a command in a new shell. `spent` names the limit for the whole session, once that is reached."""
        if (request.seconds or 0) > (most := backend.config.session.command_seconds):
            raise InputError(f"seconds: the server allows at most {most:g}")
        call = Call(SessionHost.run, session, request.command, request.stdin, request.seconds)
        result, spent = await table.call(session, call)
        if result is None:
            raise HTTPException(409, f"the session has reached its {spent}; only its diff can still be read")
        return asdict(result) | {"spent": spent}

    @router.get("/{session}/diff")
    async def diff(session: str) -> Json:
        """The changes so far, as a `patch` that /v1/grade takes."""
        return dict(await table.call(session, Call(SessionHost.diff, session)))

    @router.delete("/{session}")
    async def close_session(session: str) -> Json:
        """Closes the session. Closing one that is gone is no error."""
        table.end(session)
        return {}

    return router
