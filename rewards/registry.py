"""The rewards that a recipe can name. The `make` of each gives the function that scores the attempts at one task."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from repairgym.common.schema import Record
from repairgym.common.user_code import import_object, running_user_code
from repairgym.rewards.attempt import Attempt, Reward, Score
from repairgym.rewards.rules import FORMAT_PENALTIES, CreditRule, detail_for, execution_reward, leak_of
from repairgym.rewards.spans.coverage_credit import credit_by_coverage
from repairgym.rewards.spans.span_credit import Sharing
from repairgym.tasks import Detail

AUDITED_KINDS = ("learned", "model")
"""The rewards that a model gives, and that may therefore disagree with the tests."""


class _Weighted(Record):
    """The settings that every reward has."""

    kind: str
    name: str | None = None
    """Its name in the metrics; by default its kind."""
    weight: float = 1.0
    """A stage's reward is the weighted sum of its list."""

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def needs_verdict(self) -> bool:
        return self.kind in ("execution", "function", "leak", "void") or self.needs_effects

    @property
    def needs_effects(self) -> bool:
        return False

    @property
    def needs_coverage(self) -> bool:
        return False

    @property
    def needs_unrepaired(self) -> bool:
        """Whether it may read the verdict of a task's own code."""
        return self.kind == "function"

    @property
    def detail(self) -> Detail:
        """How much of each verdict it reads."""
        return "tests" if self.kind in ("function", "void") or self.needs_effects else "status"

    @property
    def models(self) -> dict[str, str]:
        """The learned reward models that it uses, by role."""
        return {}

    @property
    def is_audited(self) -> bool:
        return self.kind in AUDITED_KINDS


class _Shared(Sharing, _Weighted):
    """A reward whose score can be shared among the spans of the patch."""

    @property
    def needs_effects(self) -> bool:
        return self.measured

    @model_validator(mode="after")
    def _has_one_allocator(self) -> Self:
        if "line" in self.models and self.measured:
            raise ValueError("give `line` or `measured`, not both")
        if (self.sign_aware or self.credit == "advantage") and "line" not in self.models and not self.measured:
            needed = "`line` or `measured`" if self.models else "`measured`"
            raise ValueError(f"{'sign_aware' if self.sign_aware else 'credit: advantage'} needs {needed}")
        return self


class ExecutionReward(_Shared):
    """1 if every test passes. It goes to the last token, or to the spans by `measured`."""

    kind: Literal["execution"] = "execution"
    partial_credit: float = Field(default=1.0, ge=0, le=1)
    """A failing repair gets this times the share of tests that it passes."""
    credit_for: CreditRule = "fixed"
    """Which tests count. With `fixed`, those that the unrepaired code fails, provided that no other fails. With
    `fail_to_pass`, the same for a task that lists them, and otherwise all. With `all`, all."""
    by_coverage: bool = False
    """Judges each span of a Python patch by the tests that run it, and not by those that run only other spans."""

    @property
    def needs_coverage(self) -> bool:
        return self.by_coverage

    @property
    def needs_unrepaired(self) -> bool:
        return self.partial_credit > 0 and self.credit_for == "fixed"

    @property
    def detail(self) -> Detail:
        return "tests" if self.measured or self.by_coverage else detail_for(self.partial_credit, self.credit_for)

    @model_validator(mode="after")
    def _can_credit_by_coverage(self) -> Self:
        if self.by_coverage and self.measured:
            raise ValueError("give `by_coverage` or `measured`, not both")
        if self.by_coverage and not self.partial_credit:
            raise ValueError("by_coverage shares out the credit for single tests, so it needs a partial_credit above 0")
        return self

    def make(self, device: str = "cpu") -> Reward:
        def reward(attempts: Sequence[Attempt]) -> list[Score]:
            scores = [execution_reward(attempt, self.partial_credit, self.credit_for) for attempt in attempts]
            if self.by_coverage:
                return credit_by_coverage(attempts, scores, self.partial_credit, self.credit_for)
            return self.share(attempts, scores)

        return reward


class FormatReward(_Weighted):
    """0 for a well-formed patch, down to -1.5 for a reply with none."""

    kind: Literal["format"] = "format"

    def make(self, device: str = "cpu") -> Reward:
        return lambda attempts: [FORMAT_PENALTIES[attempt.reply.form] for attempt in attempts]


class CutOffReward(_Weighted):
    """-1 for a reply that reaches the token limit. Nothing else stops a policy from running on after its patch."""

    kind: Literal["cut_off"] = "cut_off"
    ramp_tokens: int = Field(default=0, ge=0)
    """DAPO's soft penalty: it grows from 0 to -1 over this many tokens before the limit."""

    def make(self, device: str = "cpu") -> Reward:
        return lambda attempts: [-1.0 if each.was_cut_off else self._ramp(each.tokens_left) for each in attempts]

    def _ramp(self, tokens_left: int | None) -> float:
        return min(tokens_left / self.ramp_tokens - 1, 0.0) if self.ramp_tokens and tokens_left is not None else 0.0


class VoidReward(_Weighted):
    """-1 for a repair whose run is void, because it took a shortcut."""

    kind: Literal["void"] = "void"

    def make(self, device: str = "cpu") -> Reward:
        """Feedback gets the mean over its edits."""
        return lambda attempts: [
            -fmean(run.verdict.void_reason is not None for run in each.edits or [each]) or 0.0 for each in attempts
        ]


class LeakReward(_Weighted):
    """Minus the share of the fix that a feedback gives away as code."""

    kind: Literal["leak"] = "leak"

    def make(self, device: str = "cpu") -> Reward:
        return lambda attempts: [-leak_of(attempt) for attempt in attempts]


class ModelReward(_Weighted):
    """A sequence classifier's score of the task and the reply."""

    kind: Literal["model"] = "model"
    model: str
    """A Hugging Face name or folder."""
    output: str | None = None
    """The label whose probability is the score, for a model with several."""
    batch_size: int = Field(default=16, ge=1)
    """Replies in one forward pass."""

    def make(self, device: str = "cpu") -> Reward:
        from repairgym.rewards.models.classifier import ClassifierReward

        return ClassifierReward(self.model, self.output, self.batch_size, device)


class FunctionReward(_Weighted):
    """A Python function of your own."""

    kind: Literal["function"] = "function"
    function: str = Field(pattern=r"^[\w.]+:\w+$")
    """`module:name`. It takes an `Attempt`, and returns a number or a list of `Credit`."""

    def make(self, device: str = "cpu") -> Reward:
        function: Callable[[Attempt], Score] = import_object(self.function, "reward")

        def reward(attempts: Sequence[Attempt]) -> list[Score]:
            with running_user_code(f"the reward {self.function}", attempts[0].task.id):
                return [function(attempt) for attempt in attempts]

        return reward


class LearnedReward(_Shared):
    """R_seq's score. It goes to the last token, or to the spans by `line` or by `measured`."""

    kind: Literal["learned"] = "learned"
    sequence: str
    """R_seq: an earlier stage's name, or a folder."""
    line: str | None = None
    """R_line: an earlier stage's name, or a folder."""

    @property
    def models(self) -> dict[str, str]:
        return {"sequence": self.sequence} | ({} if self.line is None else {"line": self.line})

    def make(self, device: str = "cpu") -> Reward:
        from repairgym.rewards.learned import SpanCredit

        return SpanCredit(self.sequence, self.line, self, device)


_RuleReward = ExecutionReward | FormatReward | CutOffReward | VoidReward | LeakReward
RewardConfig = Annotated[_RuleReward | ModelReward | FunctionReward | LearnedReward, Field(discriminator="kind")]


def detail_of(configs: Sequence[RewardConfig]) -> Detail:
    """How much of each verdict these rewards read. With none, a verdict is wanted for its own sake."""
    return min((config.detail for config in configs), key=get_args(Detail).index, default="tests")
