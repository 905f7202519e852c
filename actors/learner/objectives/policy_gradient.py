"""The policy-gradient objectives, PPO and GRPO."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from repairgym.actors.learner.config import GrpoConfig, PolicyGradient, PpoConfig
from repairgym.actors.learner.modeling.networks import OUTPUTS, Needs
from repairgym.actors.learner.objectives import losses
from repairgym.actors.learner.objectives.inputs import GroupRewards, TokenBatch
from repairgym.actors.learner.objectives.objective import Objective, Step, Targets, UpdateSize
from repairgym.actors.learner.objectives.plugins import Advantage, PolicyLoss
from repairgym.actors.learner.packing import Columns, Row, concat_rows, lengths_of, split_rows
from repairgym.common import InfrastructureError

_MAX_TEACHER_LOG_RATIO = 5.0
"""Keeps one token, which the teacher rules out, from outweighing the rest of the step."""


class _PolicyGradient(Objective):
    """The policy loss that PPO and GRPO share, with importance weights for stale samples."""

    _config: PolicyGradient

    def __init__(self, config: PolicyGradient) -> None:
        super().__init__(config)
        self.temperature = config.temperature
        self.needs = Needs(reference=config.kl_coefficient > 0)
        self._policy_loss = PolicyLoss(config.policy_loss)

    def losses(self, outputs: Columns, targets: Columns, size: UpdateSize) -> dict[str, Tensor]:
        config, logprobs, advantages = self._config, outputs["logprobs"], targets["advantages"]
        old = targets.get("logprobs", logprobs.detach())  # In a step's only update, the weights have yet to change.
        if config.self_distillation:
            # Teacher and student are the same weights. The sampler's log-probabilities may be those of older ones.
            log_ratios = (targets["teacher_logprobs"] - old).clamp(-_MAX_TEACHER_LOG_RATIO, _MAX_TEACHER_LOG_RATIO)
            advantages = advantages + config.self_distillation * log_ratios * targets["has_teacher"]
        episodes = targets["is_first"].long().cumsum(0) - 1
        each, is_clipped = self._policy_loss(
            TokenBatch(logprobs, old, advantages, episodes, targets["lengths"], *config.clips)
        )
        weights, is_capped = losses.importance_weights(
            old, targets["sampler_logprobs"], config.max_correction, mask=config.correction == "mask"
        )
        terms = {"policy_loss": self._average(weights * each, targets, size)}
        if is_clipped is not None:
            terms["clipped"] = is_clipped.sum() / size.num_tokens
        return terms | {"capped": is_capped.sum() / size.num_tokens}

    def _average(self, each: Tensor, targets: Columns, size: UpdateSize) -> Tensor:
        """These tokens' part of the update's mean loss."""
        if self._config.loss_average == "token":
            return each.sum() / size.num_tokens
        if self._config.loss_average == "sequence":
            each = each / targets["lengths"]
        return each.sum() / size.num_rows

    def _ask_teacher(self, step: Step) -> dict[str, float]:
        """For self-distillation, gives each row that has a teacher its tokens' log-probabilities after the feedback."""
        if not self._config.self_distillation:
            return {}
        students = {
            Row(prompt, row.trajectory): row
            for row in step.rows
            if (prompt := row.trajectory.teacher_prompt_ids) is not None
        }
        for rows, outputs in step.evaluate_other(list(students)):
            split_rows([students[teacher] for teacher in rows], {"teacher_logprobs": outputs["logprobs"]})
        counts = step.all_sum({"distilled": len(students), "rows": len(step.rows)})
        return {"distilled": counts["distilled"] / counts["rows"]}

    def _columns_of(self, row: Row, step: Step) -> dict[str, NDArray[Any]]:
        """The columns that the row holds, and those that follow from how it was sampled."""
        own, length = row.trajectory, row.trajectory.num_actions
        columns: dict[str, NDArray[Any]] = {
            "sampler_logprobs": own.logprobs,
            "staleness": step.policy_version - own.policy_versions.decode(),
            "lengths": np.full(length, length),
            "is_first": np.arange(length) == 0,
        }
        if self._config.self_distillation:
            columns["has_teacher"] = np.full(length, own.teacher_prompt_ids is not None)
            columns["teacher_logprobs"] = np.zeros(length)
        return columns | row.columns

    def statistics(self, columns: Columns) -> dict[str, Tensor]:
        summed: Columns = {name: columns[name] for name in ("logprobs", "reference_logprobs") if name in columns}
        if "logprobs" in columns:
            summed |= {"staleness": columns["staleness"], "is_current": columns["staleness"] == 0}
            summed["gap"] = (columns["logprobs"] - columns["sampler_logprobs"]).abs() * summed["is_current"]
        return {name: values.detach().sum(dtype=torch.float64) for name, values in summed.items()}

    def compute_metrics(self, sums: Mapping[str, float], num_tokens: int) -> dict[str, float]:
        old, most = sums["logprobs"], self._config.max_logprob_gap
        metrics = {"kl": (old - sums.get("reference_logprobs", old)) / num_tokens, "entropy": -old / num_tokens}
        metrics["staleness"] = sums["staleness"] / num_tokens
        if sums["is_current"]:
            gap = metrics["logprob_gap"] = sums["gap"] / sums["is_current"]
            if not gap <= most:
                raise InfrastructureError(
                    f"the sampler has drifted from the learner: logprob_gap is {gap:.3g}, and max_logprob_gap is {most}"
                )
        return metrics


class Ppo(_PolicyGradient):
    """PPO with a critic, and with the KL penalty in the reward."""

    _config: PpoConfig

    def __init__(self, config: PpoConfig) -> None:
        super().__init__(config)
        self.needs = Needs(config.critic, self.needs.reference)
        self.critic_lr = config.critic_lr or config.lr
        self.frozen_steps = config.critic_warmup_steps

    def prepare(self, step: Step) -> Targets:
        config = self._config
        coefficient = self.state.setdefault("kl_coefficient", config.kl_coefficient)
        metrics = {"kl_coefficient": coefficient, **self._ask_teacher(step)}
        totals = self._estimate_advantages(step, coefficient)
        metrics["value"] = totals["values"] / step.num_tokens
        if config.kl_target is not None:
            kl, count = totals["log_ratios"] / step.num_tokens, int(totals["rows"])
            adapted = losses.adapt_kl_coefficient(coefficient, kl, config.kl_target, count, config.kl_horizon)
            self.state["kl_coefficient"] = adapted
        means, scale = self._whitening(step)

        def of_row(row: Row) -> dict[str, NDArray[Any]]:
            return self._columns_of(row, step) | {"advantages": (_with_bonus(row) - means[row]) / scale}

        return Targets(of_row, metrics, totals)

    def _estimate_advantages(self, step: Step, kl_coefficient: float) -> dict[str, float]:
        """Gives each row its `raw_advantages`, and returns sums over the step.

        Advantages are whitened over the whole step, so this pass must come before any gradient is taken.
        """
        config = self._config
        sums: dict[str, Any] = Counter()

        def of_row(row: Row) -> dict[str, NDArray[Any]]:
            return self._columns_of(row, step) | {"rewards": row.trajectory.rewards.decode()}

        # On policy, the sampler has already given the log-probabilities that the KL penalty needs.
        num_stale = sum(set(row.trajectory.policy_versions.values) != {step.policy_version} for row in step.rows)
        is_on_policy = step.is_one_update and not step.all_sum({"stale": num_stale})["stale"]
        for rows, old in step.evaluate(("values", "reference_logprobs") if is_on_policy else OUTPUTS):
            given, lengths = concat_rows(rows, of_row), lengths_of(rows)
            logprobs = old.get("logprobs", given["sampler_logprobs"])
            log_ratios = logprobs - old.get("reference_logprobs", logprobs)
            rewards = given["rewards"] - kl_coefficient * log_ratios
            lam: float | Tensor = config.gae_lambda
            if config.gae_horizon is not None:
                lam = losses.adaptive_lambdas(lengths, config.gae_lambda, config.gae_horizon)
            split_rows(rows, {"raw_advantages": losses.gae(rewards, old["values"], lengths, config.gamma, lam)})
            sums.update(rows=len(rows), log_ratios=log_ratios.sum().item(), values=old["values"].sum().item())
            if step.is_one_update:  # The pass that takes the gradient computes these again.
                old.pop("logprobs", None)
            else:
                split_rows(rows, {name: old[name] for name in ("logprobs", "values")})
            sums.update({name: value.item() for name, value in self.statistics(given | old).items()})
        return step.all_sum(sums)

    def losses(self, outputs: Columns, targets: Columns, size: UpdateSize) -> dict[str, Tensor]:
        config, old = self._config, targets.get("values", outputs["values"].detach())
        returns = targets["raw_advantages"] + old
        error = losses.value_loss(outputs["values"], old, returns, config.value_clip, size.num_tokens)
        return {**super().losses(outputs, targets, size), "value_loss": config.value_coefficient * error}

    def _whitening(self, step: Step) -> tuple[dict[Row, float], float]:
        """Each row's mean, that of its group or of the step, and the standard deviation of all about their means."""
        sums = [sum(_with_bonus(row).sum() for row in group) for group in step.groups]
        overall = step.all_sum({"sum": sum(sums)})["sum"] / step.num_tokens
        means: dict[Row, float] = {}
        for group, own in zip(step.whole_groups, step.sum_by_group(sums), strict=True):
            means |= dict.fromkeys(group, own / sum(lengths_of(group)) if self._config.center == "group" else overall)
        squares = step.all_sum({"sum": sum(np.square(_with_bonus(row) - means[row]).sum() for row in step.rows)})["sum"]
        return means, math.sqrt(squares / step.num_tokens) + 1e-6


class Grpo(_PolicyGradient):
    """GRPO: an episode's advantage is its reward compared with its group's, and the KL penalty is a loss."""

    def __init__(self, config: GrpoConfig) -> None:
        super().__init__(config)
        self._advantage = Advantage(config.advantage)

    def prepare(self, step: Step) -> Targets:
        teaching = self._ask_teacher(step)
        advantages: dict[Row, float] = {}
        bonus_divisors: dict[Row, float] = {}
        for group in step.whole_groups:
            own, divisor = self._advantage(_rewards_of(group))
            advantages.update(zip(group, own, strict=True))
            bonus_divisors |= dict.fromkeys(group, divisor)

        def of_row(row: Row) -> dict[str, NDArray[Any]]:
            bonuses = row.trajectory.bonuses.decode() / bonus_divisors[row]
            return self._columns_of(row, step) | {"advantages": advantages[row] + bonuses}

        if step.is_one_update:
            return Targets(of_row, teaching, reads=OUTPUTS)
        sums: dict[str, Any] = Counter()
        for rows, old in step.evaluate(OUTPUTS):
            split_rows(rows, old)
            sums.update({name: value.item() for name, value in self.statistics(concat_rows(rows, of_row)).items()})
        return Targets(of_row, teaching, statistics=step.all_sum(sums))

    def losses(self, outputs: Columns, targets: Columns, size: UpdateSize) -> dict[str, Tensor]:
        reference = (outputs | targets).get("reference_logprobs", outputs["logprobs"].detach())
        kl = self._average(losses.kl_estimates(outputs["logprobs"], reference), targets, size)
        return {**super().losses(outputs, targets, size), "kl_loss": self._config.kl_coefficient * kl}


def _rewards_of(group: Sequence[Row]) -> GroupRewards:
    rewards = torch.tensor([row.trajectory.rewards.sum() for row in group], dtype=torch.float64)
    bonuses = torch.from_numpy(np.concatenate([row.trajectory.bonuses.decode() for row in group]))
    return GroupRewards(rewards, torch.tensor(lengths_of(group)).double(), bonuses.square().mean().sqrt().item())


def _with_bonus(row: Row) -> NDArray[np.float64]:
    return (row.columns["raw_advantages"] + row.trajectory.bonuses.decode()).astype(np.float64)
