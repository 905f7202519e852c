"""What the learner can optimise. Each objective turns a step's experience into per-token targets and a loss."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from repairgym.actors.experience import Experience, Sample
from repairgym.actors.learner import losses
from repairgym.actors.learner.config import (
    DpoConfig,
    GrpoConfig,
    ObjectiveConfig,
    PolicyGradient,
    PpoConfig,
    RankingConfig,
)
from repairgym.actors.learner.networks import OUTPUTS, Needs, Output
from repairgym.rewards.pooling import pooled_score
from repairgym.tasks.errors import InfrastructureError

_IMITATED_FROM = 0.9

Columns = dict[str, Tensor]
"""Named tensors with one value for each reply token."""


@dataclass(frozen=True)
class Step:
    groups: Sequence[Experience]
    policy_version: int
    is_one_update: bool
    """If so, the pass that finds the gradient is at the weights that the step began with."""
    evaluate: Callable[[Collection[Output]], Columns]
    """Runs the networks on every token of the step."""

    @property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group.samples]

    @property
    def lengths(self) -> list[int]:
        return [len(sample.token_ids) for sample in self.samples]

    def per_token(self, per_sample: Tensor) -> Tensor:
        return per_sample.repeat_interleave(torch.tensor(self.lengths))


@dataclass(frozen=True)
class Targets:
    columns: Columns = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    reads: tuple[Output, ...] = ("logprobs", "values")
    """The outputs that the loss is given."""


class Objective:
    """On its own it is SFT."""

    needs = Needs()
    temperature = 1.0
    epochs = minibatches = 1

    def __init__(self) -> None:
        self.state: dict[str, float] = {}
        """Saved with each checkpoint."""

    def select(self, groups: Sequence[Experience]) -> Sequence[Experience]:
        """Those that are worth a pass of the networks."""
        return groups

    def targets(self, step: Step) -> Targets:
        return Targets()

    def losses(self, outputs: Columns, targets: Columns, num_tokens: int) -> dict[str, Tensor]:
        """Named terms, whose sum is minimised. One whose name begins with _ is not logged."""
        return {"loss": losses.sft_loss(outputs["logprobs"], num_tokens)}

    def review(self, step: Step, columns: Columns) -> dict[str, float]:
        """Metrics, from the targets and the outputs that they lack. It comes before the weights change."""
        return {}


class _PolicyGradient(Objective):
    def __init__(self, config: PolicyGradient) -> None:
        super().__init__()
        self._shared = config
        self.temperature, self.epochs, self.minibatches = config.temperature, config.epochs, config.minibatches

    def select(self, groups: Sequence[Experience]) -> Sequence[Experience]:
        if not self._shared.skip_tied_groups:
            return groups
        return [g for g in groups if g.bonuses or len({round(sum(reply), 9) for reply in g.rewards}) > 1] or groups

    def losses(self, outputs: Columns, targets: Columns, num_tokens: int) -> dict[str, Tensor]:
        config, logprobs = self._shared, outputs["logprobs"]
        old = targets.get("logprobs", logprobs.detach())
        weights = losses.sampler_correction(old, targets["sampler_logprobs"], config.max_correction)
        loss = losses.policy_loss(logprobs, old, targets["advantages"], weights, config.clip, num_tokens)
        return {"policy_loss": loss}

    def review(self, step: Step, columns: Columns) -> dict[str, float]:
        old, most = columns["logprobs"], self._shared.max_logprob_gap
        metrics = {"kl": (old - columns.get("reference_logprobs", old)).mean().item(), "entropy": -old.mean().item()}
        is_current = step.per_token(torch.tensor([s.policy_version == step.policy_version for s in step.samples]))
        if is_current.any():
            gap = metrics["logprob_gap"] = (old - columns["sampler_logprobs"])[is_current].abs().mean().item()
            if not gap <= most:
                raise InfrastructureError(
                    f"the sampler has drifted from the learner: logprob_gap is {gap:.3g}, and max_logprob_gap is {most}"
                )
        return metrics


class Ppo(_PolicyGradient):
    def __init__(self, config: PpoConfig) -> None:
        super().__init__(config)
        self._config = config
        self.needs = Needs(config.critic, reference=config.kl_coefficient > 0)
        self.state["kl_coefficient"] = config.kl_coefficient

    def targets(self, step: Step) -> Targets:
        config, coefficient, lengths = self._config, self.state["kl_coefficient"], step.lengths
        # Advantages are whitened over the whole step, so values must come first. On policy, the sampler has already
        # given the log-probabilities that the KL penalty needs.
        is_on_policy = step.is_one_update and all(s.policy_version == step.policy_version for s in step.samples)
        old = step.evaluate(("values", "reference_logprobs") if is_on_policy else OUTPUTS)
        sampled = _sampler_logprobs(step)
        logprobs = old.get("logprobs", sampled)
        log_ratios = logprobs - old.get("reference_logprobs", logprobs)
        rewards = torch.tensor([reward for group in step.groups for reply in group.rewards for reward in reply])
        rewards = rewards - coefficient * log_ratios
        advantages = losses.gae(rewards, old["values"], lengths, config.gamma, config.gae_lambda)
        returns = advantages + old["values"]
        sizes = [sum(len(sample.token_ids) for sample in group.samples) for group in step.groups]
        bonuses = torch.cat([_bonuses(group) for group in step.groups])
        whitened = losses.whiten(advantages + bonuses, sizes if config.center == "group" else [sum(sizes)])
        if config.kl_target is not None:
            self.state["kl_coefficient"] = losses.adapt_kl_coefficient(
                coefficient, log_ratios.mean().item(), config.kl_target, len(lengths), config.kl_horizon
            )
        metrics = {"kl_coefficient": coefficient, "value": old["values"].mean().item()}
        return Targets({**old, "sampler_logprobs": sampled, "advantages": whitened, "returns": returns}, metrics)

    def losses(self, outputs: Columns, targets: Columns, num_tokens: int) -> dict[str, Tensor]:
        config = self._config
        error = losses.value_loss(
            outputs["values"], targets["values"], targets["returns"], config.value_clip, num_tokens
        )
        return {**super().losses(outputs, targets, num_tokens), "value_loss": config.value_coefficient * error}


class Grpo(_PolicyGradient):
    def __init__(self, config: GrpoConfig) -> None:
        super().__init__(config)
        self.needs = Needs(reference=config.kl_coefficient > 0)

    def targets(self, step: Step) -> Targets:
        scores = [torch.tensor([sum(reply) for reply in group.rewards], dtype=torch.float64) for group in step.groups]
        advantages = step.per_token(torch.cat([losses.group_advantages(group) for group in scores]))
        bonuses = [losses.group_bonuses(_bonuses(group), own) for group, own in zip(step.groups, scores, strict=True)]
        columns = {"sampler_logprobs": _sampler_logprobs(step), "advantages": advantages + torch.cat(bonuses)}
        return Targets(columns, reads=OUTPUTS) if step.is_one_update else Targets(columns | step.evaluate(OUTPUTS))

    def losses(self, outputs: Columns, targets: Columns, num_tokens: int) -> dict[str, Tensor]:
        reference = (outputs | targets).get("reference_logprobs", outputs["logprobs"].detach())
        kl = losses.kl_loss(outputs["logprobs"], reference, num_tokens)
        return {**super().losses(outputs, targets, num_tokens), "kl_loss": self._shared.kl_coefficient * kl}


class _Comparing(Objective):
    """A pair's samples may fall in different micro-batches or ranks. So a first pass finds the loss's gradient with
    respect to each output, as the targets, and the second sends that back through the network.
    """

    def losses(self, outputs: Columns, targets: Columns, num_tokens: int) -> dict[str, Tensor]:
        return {f"_{name}": (slopes * outputs[name]).sum() for name, slopes in targets.items()}


class Dpo(_Comparing):
    needs = Needs(reference=True)

    def __init__(self, config: DpoConfig) -> None:
        super().__init__()
        self._beta = config.beta

    def targets(self, step: Step) -> Targets:
        outputs = step.evaluate(OUTPUTS)
        logprobs = outputs["logprobs"].requires_grad_()
        each = (logprobs - outputs["reference_logprobs"]).split(step.lengths)
        log_ratios = torch.stack([own.sum() for own in each]).view(-1, 2)
        loss, (chosen, rejected) = losses.dpo_loss(log_ratios, self._beta), log_ratios.T
        terms = {
            "loss": loss,
            "chosen_log_ratio": chosen,
            "rejected_log_ratio": rejected,
            "accuracy": chosen > rejected,
        }
        [slopes] = torch.autograd.grad(loss, [logprobs])
        return Targets({"logprobs": slopes}, {name: term.float().mean().item() for name, term in terms.items()})


class Ranking(_Comparing):
    needs = Needs(critic="shared")

    def __init__(self, config: RankingConfig) -> None:
        super().__init__()
        self._config = config

    def targets(self, step: Step) -> Targets:
        config, outputs = self._config, step.evaluate(OUTPUTS)
        values, logprobs = outputs["values"].requires_grad_(), outputs["logprobs"].requires_grad_()
        is_text = torch.ones_like(values).index_fill(0, torch.tensor(step.lengths).cumsum(0) - 1, 0)
        each = zip(values.split(step.lengths), (is_text * logprobs).split(step.lengths), strict=True)
        scores = torch.stack([pooled_score(*own, config.pooling, config.likelihood) for own in each])
        wanted = torch.tensor([reply[-1] for group in step.groups for reply in group.rewards])
        ranking = losses.ranking_loss(scores, wanted, [len(group.samples) for group in step.groups])
        error = (scores - wanted).square().mean()
        if config.pooling == "mean":
            # Each token is held to the target. Were only their mean, a policy could end its text where they run high.
            error = error + torch.stack([own.var(correction=0) for own in values.split(step.lengths)]).mean()
        imitated = is_text * step.per_token(wanted >= _IMITATED_FROM)
        imitation = losses.sft_loss(imitated * logprobs, max(int(imitated.sum()), 1))
        loss = ranking + config.regression * error + config.imitation * imitation
        slopes = dict(zip(("values", "logprobs"), torch.autograd.grad(loss, [values, logprobs]), strict=True))
        terms = {"loss": loss, "ranking_loss": ranking, "squared_error": error, "imitation_loss": imitation}
        return Targets(slopes, {name: term.item() for name, term in terms.items()})


def _sampler_logprobs(step: Step) -> Tensor:
    return torch.tensor([logprob for sample in step.samples for logprob in sample.logprobs])


def _bonuses(group: Experience) -> Tensor:
    if not group.bonuses:
        return torch.zeros(sum(len(sample.token_ids) for sample in group.samples))
    return torch.tensor([bonus for reply in group.bonuses for bonus in reply])


def make_objective(config: ObjectiveConfig) -> Objective:
    match config:
        case PpoConfig():
            return Ppo(config)
        case GrpoConfig():
            return Grpo(config)
        case DpoConfig():
            return Dpo(config)
        case RankingConfig():
            return Ranking(config)
        case _:
            return Objective()
