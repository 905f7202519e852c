"""The data that the report's page holds. Its scripts read these fields by name."""

from dataclasses import dataclass
from typing import Literal

from repairgym.jobs.evaluation.statistics import Estimate
from repairgym.jobs.report.stored import StoredEstimate, StoredTest


@dataclass(frozen=True)
class Rate:
    """One pass rate with its confidence interval."""

    tasks: str
    """The name of the set of tasks: the held-out ones, or a benchmark."""
    stage: str
    value: float
    interval: tuple[float, float]
    num_tasks: int | None
    gain: StoredEstimate | None = None


@dataclass(frozen=True)
class Curve:
    """A metric's values over the steps of a stage."""

    steps: list[float]
    values: list[float]


@dataclass(frozen=True)
class RewardBin:
    """Samples of similar learned reward, and how often they passed."""

    reward: float
    pass_rate: Estimate
    num_samples: int


@dataclass(frozen=True)
class Calibration:
    """How often samples passed, by their learned reward, over some of a stage's steps."""

    first_step: int
    last_step: int
    bins: list[RewardBin]


@dataclass(frozen=True)
class Stage:
    """The curves and timings of one training stage."""

    name: str
    num_steps: int
    is_finished: bool
    curves: dict[str, Curve]
    """By metric. `learned_reward` is the sum of the rewards that models give."""
    seconds: dict[str, float]
    """By role, and for whole steps as `step`."""
    calibrations: list[Calibration]


@dataclass(frozen=True)
class DiffLine:
    """One line of a displayed patch."""

    sign: Literal[" ", "-", "+", "@"]
    """`@` marks a note, such as the file and line of what follows."""
    text: str
    reward: float | None = None
    """The reward of its span, which is the block of changed lines that it is in."""
    bonus: float | None = None
    """What was added to the advantage of its span's tokens."""


@dataclass(frozen=True)
class AgentTurn:
    """One reply of an agent, what its tools answered, and the credit that its tokens got."""

    reply: str
    observation: str
    reward: float | None
    bonus: float | None


@dataclass(frozen=True)
class Sample:
    """One reply of a model, with its test results, rewards and diff."""

    task_id: str
    source: str
    """Training, or the tasks of an evaluation."""
    stage: str
    step: int | None
    status: str
    passed: int
    total: int
    message: str
    tests: list[StoredTest]
    rewards: dict[str, float]
    reply: str
    feedback: str | None
    diff: list[DiffLine]
    ending: str | None = None
    turns: list[AgentTurn] | None = None


@dataclass(frozen=True)
class Statement:
    """What a task asks for, as shown beside its samples."""

    description: str
    cases: dict[str, str]
    """The source of each test, by its name, where the task has it."""


@dataclass(frozen=True)
class RunReport:
    """All that the page shows about one run or evaluation."""

    settings: dict[str, str]
    rates: list[Rate]
    stages: list[Stage]
    samples: list[Sample]
    num_samples: int
    """How many the folder has, which may be more than the page does."""
    statements: dict[str, dict[str, Statement]]
    """By the samples' source, and then by task."""
