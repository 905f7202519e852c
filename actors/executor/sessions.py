"""Holds sessions between calls, for the clients of the HTTP API. It needs no Ray."""

from repairgym.sandbox import CommandResult, ContainerError, LocalGrader, SandboxConfig, Session, SessionLimits
from repairgym.tasks import Task


class SessionHost:
    """Keeps sessions by name. A session's calls must all go to the worker that opened it."""

    def __init__(self, config: SandboxConfig) -> None:
        self._sandbox, self._sessions = LocalGrader(config), dict[str, Session]()

    def open(self, name: str, task: Task, limits: SessionLimits) -> None:
        session = self._sandbox.open_session(task, limits)
        session.start_git()
        self._sessions[name] = session

    def run(
        self, name: str, command: str, stdin: str, seconds: float | None
    ) -> tuple[CommandResult | None, str | None]:
        """Returns the result, or None if the session was spent already, and the limit that has spent it, if any."""
        session = self._find(name)
        return None if session.spent else session.run(command, stdin=stdin, seconds=seconds), session.spent

    def diff(self, name: str) -> dict[str, object]:
        work = self._find(name).work()
        return {"patch": work.diff, **({"notes": work.notes} if work.notes else {})}

    def end(self, name: str) -> None:
        if (session := self._sessions.pop(name, None)) is not None:
            session.close()

    def close(self) -> None:
        self._sandbox.close()

    def _find(self, name: str) -> Session:
        if (session := self._sessions.get(name)) is None:
            raise ContainerError("the session is closed")
        return session
