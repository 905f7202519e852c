"""An environment for mini-swe-agent 2, whose commands run in one of our sessions.

Its `environment_class` is `repairgym.envs.mini_swe_agent.SessionEnvironment`.
"""

import platform
import weakref
from functools import cache
from typing import Any

from pydantic import BaseModel

from repairgym.common import InputError
from repairgym.common.schema import suggest, validating
from repairgym.sandbox import LocalGrader, SandboxConfig, SessionLimits
from repairgym.tasks import Task, load_tasks

SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"


class SessionEnvironmentConfig(BaseModel):
    """The `environment` section of mini-swe-agent's settings. Keys of its other environments are ignored."""

    tasks: str
    """Any source of tasks."""
    task_id: str
    timeout: float = 60
    env: dict[str, str] = {}
    sandbox: SandboxConfig = SandboxConfig()
    limits: SessionLimits = SessionLimits(max_output_chars=1 << 20)
    """mini-swe-agent shortens output itself."""


class SessionEnvironment:
    """Runs the agent on a task's working copy. Its submission is that copy's diff, whatever the last command prints."""

    def __init__(self, **settings: Any) -> None:
        with validating("the environment's settings"):
            self.config = config = SessionEnvironmentConfig.model_validate(settings)
        if (task := _tasks(config.tasks).get(config.task_id)) is None:
            hint = suggest(config.task_id, list(_tasks(config.tasks)))
            raise InputError(f"{config.tasks} has no task {config.task_id!r}; {hint}")
        self.session = _sandbox(config.sandbox).open_session(task, config.limits)
        self.cleanup = weakref.finalize(self, self.session.close)
        self.session.start_git()

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        from minisweagent.exceptions import LimitsExceeded, Submitted

        command, seconds = action.get("command", ""), timeout or self.config.timeout
        result = self.session.run(command, folder=cwd, env=self.config.env, seconds=seconds)
        has_submitted = result.exit_code == 0 and result.output.lstrip().partition("\n")[0].strip() == SUBMIT
        if has_submitted or self.session.spent:
            ending, diff = Submitted if has_submitted else LimitsExceeded, self.session.diff()
            extra = {"exit_status": ending.__name__, "submission": diff}
            raise ending({"role": "exit", "content": diff, "extra": extra})
        if result.exit_code is None:
            return {"output": result.output, "returncode": -1, "exception_info": f"It was stopped: {result.limit}"}
        return {"output": result.output, "returncode": result.exit_code, "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return {**self.config.model_dump(), **platform.uname()._asdict(), **more}

    def serialize(self) -> dict[str, Any]:
        kind = f"{__name__}.{type(self).__name__}"
        return {"info": {"config": {"environment": self.config.model_dump(mode="json"), "environment_type": kind}}}


_sandbox = cache(LocalGrader)


@cache
def _tasks(source: str) -> dict[str, Task]:
    return {task.id: task for task in load_tasks(source)}
