"""The objectives that compare replies: DPO, and the ranking loss of reward models."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from repairgym.actors.learner.config import DpoConfig, RankingConfig
from repairgym.actors.learner.modeling.networks import OUTPUTS, Needs, Output
from repairgym.actors.learner.objectives import losses
from repairgym.actors.learner.objectives.objective import Objective, Step, Targets, UpdateSize
from repairgym.actors.learner.packing import Columns, Row, concat_rows, lengths_of, split_rows
from repairgym.rewards.models.reward_model import pooled_score

_IMITATED_FROM = 0.9


class _GroupObjective(Objective):
    """An objective that compares the rows of a group, which may fall in different micro-batches.

    A first pass finds the loss's gradient with respect to each output, and a second sends that through the network.
    """

    _differentiated: ClassVar[tuple[Output, ...]]

    def prepare(self, step: Step) -> Targets:
        for rows, outputs in step.evaluate(OUTPUTS):
            split_rows(rows, outputs)
        own_counts = Counter[str]()
        for group in step.groups:
            own_counts.update(self._counts(group))
        counts = step.all_sum(own_counts)
        sums: dict[str, Any] = Counter()
        for group in step.groups:
            outputs = concat_rows(group, lambda row: row.columns)
            leaves = [outputs[name].requires_grad_() for name in self._differentiated]
            terms = self._terms(group, outputs, counts)
            grad_outputs = torch.autograd.grad(terms["loss"], leaves)
            split_rows(group, dict(zip(self._differentiated, grad_outputs, strict=True)))
            sums.update({name: term.item() for name, term in terms.items()})
        return Targets(lambda row: {name: row.columns[name] for name in self._differentiated}, step.all_sum(sums))

    def losses(self, outputs: Columns, targets: Columns, size: UpdateSize) -> dict[str, Tensor]:
        return {f"_{name}": (grad_output * outputs[name]).sum() for name, grad_output in targets.items()}

    def _counts(self, group: Sequence[Row]) -> dict[str, int]:
        """The group's part of each count that the loss is averaged over."""
        return {"groups": 1}

    def _terms(self, group: Sequence[Row], outputs: Columns, counts: Mapping[str, float]) -> dict[str, Tensor]:
        """The group's part of the step's `loss`, and of its other metrics."""
        raise NotImplementedError


class Dpo(_GroupObjective):
    """DPO. Each group is a chosen reply and a rejected one."""

    _config: DpoConfig
    _differentiated = ("logprobs",)
    needs = Needs(reference=True)

    def _terms(self, group: Sequence[Row], outputs: Columns, counts: Mapping[str, float]) -> dict[str, Tensor]:
        each = (outputs["logprobs"] - outputs["reference_logprobs"]).split(lengths_of(group))
        chosen, rejected = pair = torch.stack([own.sum() for own in each])
        terms = {"loss": losses.dpo_loss(pair[None], self._config.beta), "accuracy": chosen > rejected}
        terms |= {"chosen_log_ratio": chosen, "rejected_log_ratio": rejected}
        return {name: term / counts["groups"] for name, term in terms.items()}


class Ranking(_GroupObjective):
    """Trains a reward model. Each row ends with a closing token, whose reward is the row's target."""

    _config: RankingConfig
    _differentiated = ("values", "logprobs")
    needs = Needs(critic="shared")

    def __init__(self, config: RankingConfig) -> None:
        super().__init__(config)
        self.critic_lr = config.head_lr or config.lr

    def _counts(self, group: Sequence[Row]) -> dict[str, int]:
        wanted = _target_scores(group)
        num_imitated = int(((torch.tensor(lengths_of(group)) - 1) * (wanted >= _IMITATED_FROM)).sum())
        return {"ranked": int(wanted.min() < wanted.max()), "rows": len(group), "imitated": num_imitated}

    def _terms(self, group: Sequence[Row], outputs: Columns, counts: Mapping[str, float]) -> dict[str, Tensor]:
        config, wanted, values = self._config, _target_scores(group), outputs["values"].split(lengths_of(group))
        texts = [own[:-1] for own in outputs["logprobs"].split(lengths_of(group))]
        each = zip(values, texts, strict=True)
        scores = torch.stack([pooled_score(*own, config.pooling, config.likelihood) for own in each])
        ranking = losses.ranking_loss(scores, wanted) / max(counts["ranked"], 1)
        error = (scores - wanted).square().sum() / counts["rows"]
        if config.pooling == "mean":
            # Every token is held to the target. Were only their mean, a policy could end its text where they run high.
            error = error + torch.stack([own.var(correction=0) for own in values]).sum() / counts["rows"]
        imitated = torch.stack([own.sum() for own in texts]) * (wanted >= _IMITATED_FROM)
        imitation = losses.sft_loss(imitated, max(int(counts["imitated"]), 1))
        loss = ranking + config.regression * error + config.imitation * imitation
        return {"loss": loss, "ranking_loss": ranking, "squared_error": error, "imitation_loss": imitation}


def _target_scores(group: Sequence[Row]) -> Tensor:
    return torch.tensor([row.trajectory.rewards.values[-1] for row in group])
