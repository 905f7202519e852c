"""mini-swe-agent 2 in our sessions: `SessionEnvironment` is an `environment_class`, and `run` an external agent."""

import os
import platform
import threading
import weakref
from functools import cache
from typing import Any

from pydantic import BaseModel

from repairgym.common import InputError
from repairgym.common.schema import suggest, validating
from repairgym.sandbox import LocalGrader, SandboxConfig, Session, SessionLimits
from repairgym.tasks import Task, load_tasks

SUBMIT = "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
_IMPORTING = threading.Lock()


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

    def __init__(self, session: Session | None = None, **settings: Any) -> None:
        """Without a session, it opens one for the task that the settings name."""
        with validating("the environment's settings"):
            known = {} if session is None else {"tasks": "", "task_id": session.task.id}
            self.config = SessionEnvironmentConfig.model_validate(known | settings)
        self.session = session or _open_session(self.config)
        self.cleanup = weakref.finalize(self, self.session.close if session is None else lambda: None)

    def execute(self, action: dict[str, Any], cwd: str = "", *, timeout: float | None = None) -> dict[str, Any]:
        from minisweagent.exceptions import LimitsExceeded, Submitted

        command, seconds = action.get("command", ""), timeout or self.config.timeout
        result = self.session.run(command, folder=cwd, env=self.config.env, seconds=seconds)
        has_submitted = result.exit_code == 0 and result.output.lstrip().partition("\n")[0].strip() == SUBMIT
        if has_submitted or self.session.spent:
            ending, work = Submitted if has_submitted else LimitsExceeded, self.session.work()
            extra = {"exit_status": ending.__name__, "submission": work.diff, "notes": list(work.notes)}
            raise ending({"role": "exit", "content": work.diff, "extra": extra})
        if result.exit_code is None:
            return {"output": result.output, "returncode": -1, "exception_info": f"It was stopped: {result.limit}"}
        return {"output": result.output, "returncode": result.exit_code, "exception_info": ""}

    def get_template_vars(self, **more: Any) -> dict[str, Any]:
        return {**self.config.model_dump(), **platform.uname()._asdict(), **more}

    def serialize(self) -> dict[str, Any]:
        kind = f"{__name__}.{type(self).__name__}"
        return {"info": {"config": {"environment": self.config.model_dump(mode="json"), "environment_type": kind}}}


def run(session: Session, url: str) -> bool:
    """Runs mini-swe-agent's default agent and model classes with its own `mini.yaml`. Returns whether it submitted."""
    with _IMPORTING:  # Episodes start side by side, and these packages cannot be imported by two threads at once.
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # Otherwise it downloads a list of prices.
        os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")
        import litellm
        from minisweagent.agents.default import DefaultAgent
        from minisweagent.config import builtin_config_dir, get_config_from_spec
        from minisweagent.models.litellm_model import LitellmModel

    litellm.suppress_debug_info = True
    config = get_config_from_spec(builtin_config_dir / "mini.yaml")
    settings = config["model"] | {"model_name": "openai/policy", "cost_tracking": "ignore_errors"}
    settings["model_kwargs"] = settings.get("model_kwargs", {}) | {"api_base": url, "api_key": "none", "timeout": 3600}
    environment = SessionEnvironment(session, timeout=session.limits.command_seconds, **config["environment"])
    agent = DefaultAgent(LitellmModel(**settings), environment, **config["agent"])
    return bool(agent.run(session.task.description)["exit_status"] == "Submitted")


def _open_session(config: SessionEnvironmentConfig) -> Session:
    if (task := _tasks(config.tasks).get(config.task_id)) is None:
        hint = suggest(config.task_id, list(_tasks(config.tasks)))
        raise InputError(f"{config.tasks} has no task {config.task_id!r}; {hint}")
    session = _sandbox(config.sandbox).open_session(task, config.limits)
    session.start_git()
    return session


_sandbox = cache(LocalGrader)


@cache
def _tasks(source: str) -> dict[str, Task]:
    return {task.id: task for task in load_tasks(source)}
