"""One DeepSpeed rank. It needs no Ray.

Every rank is given the whole step, and works out the same targets from it. Only the forward and backward passes are
divided between the ranks.
"""

import gc
import math
import random
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed
import transformers
from safetensors.torch import save_file
from transformers.integrations import HfDeepSpeedConfig

from repairgym.actors.experience import Experience
from repairgym.actors.learner import distributed
from repairgym.actors.learner.config import LearnerConfig, ObjectiveConfig, PpoConfig, RankingConfig
from repairgym.actors.learner.losses import lr_share
from repairgym.actors.learner.networks import Networks
from repairgym.actors.learner.objectives import Columns, Step, make_objective
from repairgym.actors.learner.packing import MicroBatch, Trajectory, pack
from repairgym.actors.learner.weights import Weight, encode_chunks, plan_chunks, policy_weights
from repairgym.tasks.errors import InfrastructureError, InputError
from repairgym.tasks.storage import local_copy

_TAG = "state"


class Learner:
    """Every method is collective: all ranks call it, in the same order."""

    def __init__(
        self, config: LearnerConfig, rank: int, rendezvous: distributed.Rendezvous, listener: socket.socket | None
    ) -> None:
        self._config, self._rank = config, rank
        self._engine: Any = None
        self._networks: Networks
        self._optimizer: torch.optim.Optimizer
        self.version = 0
        """The number of steps taken in this stage."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        distributed.join(config, rank, rendezvous, listener)

    def begin(self, model: str, objective: ObjectiveConfig, seed: int) -> bool:
        """Starts a stage from a model's name or folder. Returns whether samples will share their prompt."""
        import deepspeed

        if self._engine is not None:
            self._engine.destroy()
            del self._engine, self._networks, self._optimizer
            gc.collect()
        self._model, self._optimization, self._seed, self.version = local_copy(model), objective, seed, 0
        self._objective = make_objective(objective)
        settings = distributed.deepspeed_settings(self._config, objective)
        self._sharded_loading = HfDeepSpeedConfig(settings)  # While it lives, ZeRO-3 models are loaded in shards.
        torch.manual_seed(seed)
        try:
            dtype = distributed.dtype_of(self._config)
            self._networks = Networks(self._model, self._config, self._objective.needs, dtype)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {model}: {error}") from None
        self._optimizer = _make_optimizer(self._networks, objective)
        self._peak_lrs = [group["lr"] for group in self._optimizer.param_groups]
        self._engine, *_ = deepspeed.initialize(model=self._networks, optimizer=self._optimizer, config=settings)
        return bool(self._networks.shares_prefixes)

    def step(self, *offered: Experience) -> dict[str, float]:
        objective, plan = self._objective, self._optimization
        groups = objective.select(offered)
        targets = objective.targets(Step(groups, self.version, lambda: self.evaluate(*groups)))
        share = lr_share(self.version, plan.steps, plan.warmup_steps, plan.final_lr_share)
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = share * peak
        by_group = _trajectories(groups)
        num_minibatches = min(objective.minibatches, len(groups))
        totals: dict[str, float] = defaultdict(float)
        for epoch in range(objective.epochs):
            random.Random(f"{self._seed}/{self.version}/{epoch}").shuffle(by_group)
            for number in range(num_minibatches):
                minibatch = [trajectory for group in by_group[number::num_minibatches] for trajectory in group]
                for name, value in self._update(minibatch, targets.columns).items():
                    totals[name] += value / (objective.epochs * num_minibatches)
        self.version += 1
        return {**targets.metrics, **totals, "lr": share * plan.lr, "groups_trained": len(groups)}

    @torch.no_grad()
    def evaluate(self, *groups: Experience) -> Columns:
        """The networks' outputs for every reply token, in order, on every rank."""
        trajectories = [trajectory for group in _trajectories(groups) for trajectory in group]
        num_tokens = sum(len(trajectory.reply_ids) for trajectory in trajectories)
        columns: Columns = defaultdict(lambda: torch.zeros(num_tokens, device=self._engine.device))
        for batch in self._micro_batches(trajectories):
            for name, values in self._engine(
                batch, self._objective.temperature, self._objective.needs.reference
            ).items():
                columns[name][batch.slots] = values
        for values in columns.values():
            torch.distributed.all_reduce(values)
        return {name: values.cpu() for name, values in columns.items()}

    def _update(self, trajectories: list[Trajectory], targets: Columns) -> dict[str, float]:
        num_tokens = sum(len(trajectory.reply_ids) for trajectory in trajectories)
        parts = []
        for batch in self._micro_batches(trajectories):
            own = {name: values[batch.slots.cpu()].to(self._engine.device) for name, values in targets.items()}
            terms = self._objective.losses(self._engine(batch, self._objective.temperature), own, num_tokens)
            losses = torch.stack(list(terms.values()))
            # DeepSpeed averages gradients over the ranks, and these losses are already shares of the whole.
            self._engine.backward(losses.sum() * self._config.ranks, scale_wrt_gas=False)
            parts.append(losses.detach())
        totals = torch.stack(parts).sum(0)
        torch.distributed.all_reduce(totals)
        if not math.isfinite(totals.sum().item()):
            raise InfrastructureError(f"the loss is not finite at step {self.version + 1}; try a lower lr")
        self._engine.step()
        return {name: total for name, total in zip(terms, totals.tolist(), strict=True) if not name.startswith("_")}

    def _micro_batches(self, trajectories: list[Trajectory]) -> Iterator[MicroBatch]:
        budget, networks = self._config.micro_batch_tokens, self._networks
        # At twice the model's width, attention is about a quarter of a row's cost.
        row_tokens = 2 * networks.policy.config.hidden_size if networks.shares_prefixes else None
        for batch in pack(trajectories, budget, row_tokens=row_tokens, rank=self._rank, num_ranks=self._config.ranks):
            yield batch.to(self._engine.device)

    def weights(self) -> list[Weight]:
        return policy_weights(self._networks.policy)

    def count_chunks(self) -> int:
        return len(plan_chunks(self.weights()))

    def export(self) -> Iterator[int | bytes]:
        """The policy version, then `count_chunks()` chunks of its weights."""
        yield self.version
        yield from encode_chunks(plan_chunks(self.weights()), is_sender=self._rank == 0)

    def save_checkpoint(self, folder: Path) -> None:
        """Frozen weights are left out: `begin` loads them again."""
        state = {"version": self.version, "objective": self._objective.state}
        (folder / _TAG).mkdir(parents=True, exist_ok=True)  # DeepSpeed makes it on rank 0's disk alone.
        self._engine.save_checkpoint(
            str(folder), _TAG, {"repairgym": state}, save_latest=False, exclude_frozen_parameters=True
        )

    def load_checkpoint(self, folder: Path) -> None:
        path, saved = self._engine.load_checkpoint(str(folder), _TAG, load_module_strict=False)
        if path is None:
            raise InputError(f"the checkpoint in {folder} cannot be read")
        self.version, self._objective.state = saved["repairgym"]["version"], saved["repairgym"]["objective"]

    def save_model(self, folder: Path) -> None:
        """In Hugging Face format, with the tokenizer."""
        tensors = {}
        for weight in self.weights():
            tensor = weight.gather()
            if self._rank == 0:
                tensors[weight.name] = tensor.cpu()
        if self._rank == 0:
            self._networks.policy.save_pretrained(folder, state_dict=tensors)
            transformers.AutoTokenizer.from_pretrained(self._model).save_pretrained(folder)
        torch.distributed.barrier()

    def save_head(self, path: Path) -> None:
        """The scalar head, which with the saved model makes a reward model."""
        assert self._networks.value_head is not None
        head = {weight.name: weight.gather().cpu() for weight in policy_weights(self._networks.value_head)}
        if self._rank == 0:
            save_file(head, path)
        torch.distributed.barrier()


def _trajectories(groups: Sequence[Experience]) -> list[list[Trajectory]]:
    slots = accumulate((len(sample.token_ids) for group in groups for sample in group.samples), initial=0)
    return [[Trajectory(group.prompt_ids, s.token_ids, next(slots)) for s in group.samples] for group in groups]


def _make_optimizer(networks: Networks, config: ObjectiveConfig) -> torch.optim.Optimizer:
    critic_lr = config.lr
    if isinstance(config, PpoConfig):
        critic_lr = config.critic_lr or config.lr
    elif isinstance(config, RankingConfig):
        critic_lr = config.head_lr or config.lr
    groups: dict[tuple[float, float], list[torch.Tensor]] = defaultdict(list)
    for name, parameter in networks.named_parameters():
        if parameter.requires_grad:
            is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
            lr = config.lr if name.startswith("policy.") else critic_lr
            groups[lr, config.weight_decay * is_matrix].append(parameter)
    settings = [{"params": members, "lr": lr, "weight_decay": decay} for (lr, decay), members in groups.items()]
    if config.optimizer == "sgd":
        return torch.optim.SGD(settings)
    return torch.optim.AdamW(settings, betas=(0.9, 0.95), fused=True)
