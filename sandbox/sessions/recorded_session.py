"""The session of a Harbor task, whose work may change anything in its container."""

import shlex
from collections.abc import Mapping

from repairgym.sandbox.sessions.changes import Work
from repairgym.sandbox.sessions.session import Session, SessionLimits, Sessions
from repairgym.tasks import Task, write_diff
from repairgym.tasks.readers.harbor import SCRIPT


class RecordedSession(Session):
    """Its one change is a script of its commands. Grading runs that script in a clean container."""

    def __init__(self, task: Task, limits: SessionLimits, sessions: Sessions) -> None:
        super().__init__(task, limits, sessions)
        self._lines: list[str] = []

    def _record(self, command: str, folder: str, env: Mapping[str, str], stdin: str, seconds: float) -> None:
        if "\0" not in command + stdin:
            settings = [f"{name}={value}" for name, value in env.items()]
            line = shlex.join(["env", *settings, "timeout", "--foreground", f"{seconds:g}", self._shell, "-c", command])
            line = f"(cd {shlex.quote(folder)} && {line})" if folder else line
            self._lines.append(f"printf %s {shlex.quote(stdin)} | {line}\n" if stdin else f"{line}\n")

    def start_git(self) -> None:
        """There is no project to keep a history of."""

    def work(self) -> Work:
        changes = {SCRIPT: "".join(self._lines).encode(errors="replace").decode()} if self._lines else {}
        return Work({**changes}, write_diff(self.sources, changes))
