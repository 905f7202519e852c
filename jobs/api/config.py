"""Settings of the API."""

from dataclasses import replace

from pydantic import Field

from repairgym.actors import ExecutorConfig, FrozenModel, ScorerConfig
from repairgym.cluster.plan import Demand
from repairgym.common.schema import Record
from repairgym.envs import Editing
from repairgym.envs.config import AgentConfig
from repairgym.sandbox import SessionLimits
from repairgym.tasks import Limits

TOKEN_VARIABLE = "REPAIRGYM_TOKEN"


class ServedEditor(FrozenModel, Editing):
    """The model that fixes code by following feedback, and how its fixes are sampled."""


class ServiceConfig(Record):
    """The settings of `repairgym serve`: its tasks, models, worker pools and limits on requests."""

    tasks: str | None = None
    """Tasks that a request may name by id. Only these may have repositories, images or higher limits."""
    repair: FrozenModel | None = None
    feedback: FrozenModel | None = None
    editor: ServedEditor | None = None
    sequence_reward: str | None = None
    line_reward: str | None = None
    agent: AgentConfig | None = None
    """With this, even as `{}`, the repair model works as an agent. One that was trained as an agent always does."""
    max_turns: int | None = Field(default=None, ge=1)
    """An agent's episode ends after this many replies. By default, as in its training."""
    max_prompt_tokens: int = Field(default=4096, ge=1)
    max_reply_tokens: int = Field(default=1024, ge=1)
    executor: ExecutorConfig = ExecutorConfig()
    scorer: ScorerConfig = ScorerConfig()
    limits: Limits = Limits()
    """The highest limits that a request may ask for, for each test."""
    max_tests: int = Field(default=256, ge=1)
    """The most tests in a task that a request brings."""
    max_body_mb: float = Field(default=16, gt=0)
    upload_seconds: float = Field(default=60, gt=0)
    """A body that has not arrived whole by then is answered with 408."""
    max_requests: int = Field(default=256, ge=1)
    """The most requests in progress at a time. More are answered with 504."""
    queue_seconds: float = Field(default=15, gt=0)
    """A test that has not begun by then is answered with 504, before verl's client gives up at 30 s."""
    max_sessions: int = Field(default=0, ge=0)
    """The most sessions that are open at a time. With 0, the server has none."""
    session: SessionLimits = SessionLimits()
    session_idle_seconds: float = Field(default=600, gt=0)
    """A session that gets no request for this long is closed."""
    wait_seconds: float = Field(default=0, ge=0)
    """How long to wait for an autoscaler to bring nodes."""

    @property
    def models(self) -> dict[str, FrozenModel]:
        models = {"repair": self.repair, "feedback": self.feedback, "editor": self.editor}
        return {role: model for role, model in models.items() if model is not None}

    @property
    def demands(self) -> list[Demand]:
        pools = {role: model.rollout for role, model in self.models.items()}
        scorers = {"scorer": self.scorer} if self.sequence_reward or self.line_reward else {}
        others = [Demand(role, pool.workers, pool.cpus, pool.gpus) for role, pool in [*pools.items(), *scorers.items()]]  # type: ignore[attr-defined]
        sessions = [replace(self.executor.demand, role="session", cpus=None)] if self.max_sessions else []
        return [self.executor.demand, *sessions, *others]
