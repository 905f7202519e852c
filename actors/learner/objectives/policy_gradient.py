"""The policy-gradient objectives, PPO and GRPO."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from repairgym.actors.learner.config import GrpoConfig, PolicyGradient, PpoConfig
from repairgym.actors.learner.modeling.networks import OUTPUTS, Needs
from repairgym.actors.learner.objectives import losses
from repairgym.actors.learner.objectives.objective import (
    Columns,
    Objective,
    Step,
    Targets,
    UpdateSize,
    concat_rows,
    lengths_of,
    new_sums,
    split_rows,
)
from repairgym.actors.learner.packing import Row
from repairgym.common import InfrastructureError

_MAX_TEACHER_LOG_RATIO = 5.0
"""Keeps one token, which the teacher rules out, from outweighing the rest of the step."""


class _PolicyGradient(Objective):
    """The policy loss that PPO and GRPO share, with importance weights for stale samples."""

    _config: PolicyGradient

    def __init__(self, config: PolicyGradient) -> None:
        super().__init__(config)
        self.temperature = config.temperature
        self.needs = Needs(getattr(config, "critic", None), reference=config.kl_coefficient > 0)

    def losses(self, outputs: Columns, targets: Columns, size: UpdateSize) -> dict[str, Tensor]:
        config, logprobs, advantages = self._config, outputs["logprobs"], targets["advantages"]
        advantages = advantages + config.self_distillation * targets.get("teacher_log_ratios", 0)
        old, high = targets.get("logprobs", logprobs.detach()), config.clip_high or config.clip
        sampled, mask = targets["sampler_logprobs"], config.correction == "mask"
        weights, is_capped = losses.importance_weights(old, sampled, config.max_correction, mask=mask)
        if config.policy_loss == "gspo":
            ratios = losses.sequence_ratios(logprobs - old, targets["is_first"], targets["lengths"])
        else:
            ratios = (logprobs - old).exp()
        if config.policy_loss == "cispo":
            each, is_clipped = losses.cispo_losses(logprobs, ratios, advantages, high)
        else:
            each, is_clipped = losses.clipped_losses(ratios, advantages, config.clip, high)
        shares = {"clipped": is_clipped.sum() / size.num_tokens, "capped": is_capped.sum() / size.num_tokens}
        return {"policy_loss": self._average(weights * each, targets, size), **shares}

    def _average(self, each: Tensor, targets: Columns, size: UpdateSize) -> Tensor:
        """These tokens' part of the update's mean loss."""
        if self._config.loss_average == "token":
            return each.sum() / size.num_tokens
        return (each / targets["lengths"] if self._config.loss_average == "sequence" else each).sum() / size.num_rows

    def _ask_teacher(self, step: Step) -> dict[str, float]:
        """For self-distillation, gives each row the log of its tokens' probability with feedback over that without."""
        if not self._config.self_distillation:
            return {}
        students = {
            Row(prompt, row.trajectory): row
            for row in step.rows
            if (prompt := row.trajectory.teacher_prompt_ids) is not None
        }
        for rows, outputs in step.evaluate_other(list(students)):
            split_rows(rows, outputs)
        for row in step.rows:
            row.columns["teacher_log_ratios"] = np.zeros(row.trajectory.num_actions, np.float32)
        for teacher, row in students.items():
            log_ratios = teacher.columns["logprobs"] - row.trajectory.logprobs
            row.columns["teacher_log_ratios"] = log_ratios.clip(-_MAX_TEACHER_LOG_RATIO, _MAX_TEACHER_LOG_RATIO)
        counts = step.all_sum({"distilled": len(students), "rows": len(step.rows)})
        return {"distilled": counts["distilled"] / counts["rows"]}

    def _sampled(self, row: Row, step: Step) -> dict[str, NDArray[Any]]:
        """The columns that follow from how a row was sampled."""
        own, config = row.trajectory, self._config
        columns = {"sampler_logprobs": own.logprobs, "staleness": step.policy_version - own.policy_versions.decode()}
        if config.policy_loss == "gspo" or config.loss_average == "sequence":
            columns |= {"lengths": np.full(own.num_actions, own.num_actions), "is_first": np.eye(1, own.num_actions)[0]}
        return columns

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

    def prepare(self, step: Step) -> Targets:
        config, coefficient = self._config, self.state.setdefault("kl_coefficient", self._config.kl_coefficient)
        teaching = self._ask_teacher(step)
        # Advantages are whitened over the whole step, so the values must come first. On policy, the sampler has already
        # given the log-probabilities that the KL penalty needs.
        num_stale = sum(set(row.trajectory.policy_versions.values) != {step.policy_version} for row in step.rows)
        counts, sums = step.all_sum({"stale": num_stale, "rows": len(step.rows)}), new_sums()
        is_on_policy = step.is_one_update and not counts["stale"]
        for rows, old in step.evaluate(("values", "reference_logprobs") if is_on_policy else OUTPUTS):
            given = concat_rows(
                rows, lambda row: self._sampled(row, step) | {"rewards": row.trajectory.rewards.decode()}
            )
            logprobs = old.get("logprobs", given["sampler_logprobs"])
            log_ratios = logprobs - old.get("reference_logprobs", logprobs)
            rewards = given["rewards"] - coefficient * log_ratios
            lengths, least, horizon = lengths_of(rows), config.gae_lambda, config.gae_horizon
            lam = least if horizon is None else losses.adaptive_lambdas(lengths, least, horizon)
            split_rows(rows, {"raw_advantages": losses.gae(rewards, old["values"], lengths, config.gamma, lam)})
            sums.update(log_ratios=log_ratios.sum().item(), values=old["values"].sum().item())
            if step.is_one_update:  # The pass that takes the gradient computes these again.
                old.pop("logprobs", None)
            else:
                split_rows(rows, {name: old[name] for name in ("logprobs", "values")})
            sums.update({name: value.item() for name, value in self.statistics(given | old).items()})
        totals, (means, scale) = step.all_sum(sums), self._whitening(step)
        if config.kl_target is not None:
            kl, count = totals["log_ratios"] / step.num_tokens, int(counts["rows"])
            adapted = losses.adapt_kl_coefficient(coefficient, kl, config.kl_target, count, config.kl_horizon)
            self.state["kl_coefficient"] = adapted
        return Targets(
            lambda row: (
                row.columns | self._sampled(row, step) | {"advantages": (_with_bonus(row) - means[row]) / scale}
            ),
            {"kl_coefficient": coefficient, "value": totals["values"] / step.num_tokens, **teaching},
            totals,
        )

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

    _config: GrpoConfig

    def prepare(self, step: Step) -> Targets:
        advantages, bonus_scales, sums = dict[Row, float](), dict[Row, float](), new_sums()
        teaching = self._ask_teacher(step)
        for group in step.whole_groups:
            scores = torch.tensor([row.trajectory.rewards.sum() for row in group], dtype=torch.float64)
            bonuses = concat_rows(group, lambda row: {"bonuses": row.trajectory.bonuses.decode()})["bonuses"]
            advantages |= dict(
                zip(group, losses.group_advantages(scores, self._config.advantage).tolist(), strict=True)
            )
            bonus_scales |= dict.fromkeys(group, losses.advantage_scale(scores, self._config.advantage, bonuses))

        def of_row(row: Row) -> dict[str, NDArray[Any]]:
            own = advantages[row] + row.trajectory.bonuses.decode() / bonus_scales[row]
            return {**row.columns, **self._sampled(row, step), "advantages": own}

        if step.is_one_update:
            return Targets(of_row, teaching, reads=OUTPUTS)
        for rows, old in step.evaluate(OUTPUTS):
            split_rows(rows, old)
            sums.update({name: value.item() for name, value in self.statistics(concat_rows(rows, of_row)).items()})
        return Targets(of_row, teaching, statistics=step.all_sum(sums))

    def losses(self, outputs: Columns, targets: Columns, size: UpdateSize) -> dict[str, Tensor]:
        reference = (outputs | targets).get("reference_logprobs", outputs["logprobs"].detach())
        kl = self._average(losses.kl_estimates(outputs["logprobs"], reference), targets, size)
        return {**super().losses(outputs, targets, size), "kl_loss": self._config.kl_coefficient * kl}


def _with_bonus(row: Row) -> NDArray[np.float64]:
    return (row.columns["raw_advantages"] + row.trajectory.bonuses.decode()).astype(np.float64)
