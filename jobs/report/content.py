"""The data that the report's page holds. Its scripts read these fields by name."""

from dataclasses import dataclass, field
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
    num_unprepared: int = 0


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
class TestedReward:
    """The learned reward and the pass rate by step, both of the same tested samples."""

    reward: Curve
    pass_rate: Curve
    num_samples: int
    first_reward: float
    """This and `first_pass_rate` are the means over the audit's first window."""
    first_pass_rate: float
    scale: float
    """The rise in reward that predicts a rise in pass rate from 0 to 1."""


@dataclass(frozen=True)
class Audit:
    """What the audit of a stage's learned reward has found."""

    num_tested: int
    num_needed: int
    """How many samples must be tested before it has a finding."""
    diverged_at_step: int | None
    step: int | None
    """The step of its latest finding, which has the `gap`, and the `limit` above which that raises the alarm."""
    gap: float | None
    limit: float | None
    tested: TestedReward | None


@dataclass(frozen=True)
class Stage:
    """How far one stage has come, with the curves and timings of any steps that it has taken."""

    name: str
    is_finished: bool
    step: int | None = None
    planned_steps: int | None = None
    curves: dict[str, Curve] = field(default_factory=dict)
    """By metric. `learned_reward` is the sum of the rewards that models give."""
    seconds: dict[str, float] = field(default_factory=dict)
    """By role, and for whole steps as `step`."""
    calibrations: list[Calibration] = field(default_factory=list)
    audit: Audit | None = None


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
    number: int
    """Tells apart the samples of one task, stage and step, so that a link can name one."""
    status: str
    passed: int
    total: int
    message: str
    tests: list[StoredTest]
    rewards: dict[str, float]
    reply: str
    feedback: str | None
    diff: list[DiffLine]
    unmatched: list[str] | None
    """If the patch does not apply, the paths that it names."""
    draft: list[tuple[str, str]] | None
    """The path and text of each file that the reply was to edit, where those are not the task's own."""
    ending: str | None
    turns: list[AgentTurn] | None


@dataclass(frozen=True)
class Outcome:
    """How the greedy reply to one task ended."""

    task_id: str
    status: str
    digest: str | None
    """Identifies the task's code and tests, where the folder has it."""
    sample: int | None
    """The reply's place among the run's samples, if the page holds it."""


@dataclass(frozen=True)
class Evaluation:
    """One stage's outcomes on a whole set of tasks."""

    source: str
    stage: str
    outcomes: list[Outcome]


@dataclass(frozen=True)
class Statement:
    """What a task asks for, as shown beside its samples."""

    description: str
    cases: dict[str, str]
    """The source of each test, by its name, where the task has it."""
    code: list[tuple[str, str]]
    """The path and text of each file that its prompt shows."""
    is_excerpt: bool


@dataclass(frozen=True)
class RunReport:
    """All that the page shows about one run or evaluation."""

    title: str
    """What was trained or evaluated, in a few words."""
    settings: dict[str, str]
    rates: list[Rate]
    stages: list[Stage]
    """All of them, in running order."""
    evaluations: list[Evaluation]
    samples: list[Sample]
    num_samples: int
    """How many the folder has, which may be more than the page does."""
    statements: dict[str, dict[str, Statement]]
    """By the samples' source, and then by task."""
