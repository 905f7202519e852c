"""One DeepSpeed rank. It needs no Ray.

Every rank is given the whole step, and works out the same targets from it. Only the forward and backward passes are
divided between the ranks.
"""

import gc
import logging
import math
import random
import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed
import transformers
from safetensors.torch import save_file
from transformers.integrations import HfDeepSpeedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from repairgym.actors.chunks import Adapter, Chunk
from repairgym.actors.experience import Experience, Export
from repairgym.actors.learner import distributed
from repairgym.actors.learner.config import LearnerConfig, ObjectiveConfig, PpoConfig, RankingConfig
from repairgym.actors.learner.kernels import Kernels, choose_kernels
from repairgym.actors.learner.losses import lr_share
from repairgym.actors.learner.networks import OUTPUTS, Networks
from repairgym.actors.learner.objectives import Columns, Step, make_objective
from repairgym.actors.learner.packing import Trajectory, collate, divide
from repairgym.actors.learner.passes import Passes
from repairgym.actors.learner.saving import save_policy
from repairgym.actors.learner.weights import Weight, export_adapter, export_chunks, plan_chunks, policy_weights
from repairgym.rewards.tokenizer import load_tokenizer
from repairgym.tasks.errors import InfrastructureError, InputError
from repairgym.tasks.storage import local_copy

_TAG = "state"
_NOT_SHARED = "This model cannot share a prompt between samples exactly, so each has a row and logits of its own."


class Learner:
    """Every method is collective: all ranks call it, in the same order."""

    def __init__(
        self, config: LearnerConfig, rank: int, rendezvous: distributed.Rendezvous, listener: socket.socket | None
    ) -> None:
        self._config, self._rank = config, rank
        self._engine: Any = None
        self._networks: Networks
        self._optimizer: torch.optim.Optimizer
        self._sharded_loading: Any = None
        self._num_stages = 0
        self.version = 0
        """The number of steps taken in this stage."""
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it, and it warns of optional kernels.
        distributed.join(config, rank, rendezvous, listener)

    def begin(self, model: str, objective: ObjectiveConfig, seed: int) -> list[str]:
        """Starts a stage from a model's name or folder. Returns a note on each fast path that cannot be used."""
        if self._engine is not None:
            self._engine.destroy()
            del self._networks, self._optimizer
            self._engine = self._sharded_loading = None
            gc.collect()
        self._model, self._optimization, self._seed, self.version = local_copy(model), objective, seed, 0
        self._objective, self._num_stages = make_objective(objective), self._num_stages + 1
        config, settings = self._config, distributed.deepspeed_settings(self._config, objective)
        try:
            kernels = self._choose_kernels()
            self._sharded_loading = HfDeepSpeedConfig(settings)  # While it lives, ZeRO-3 models are loaded in shards.
            torch.manual_seed(seed)
            self._networks = Networks(self._model, config, self._objective.needs, kernels)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {model}: {error}") from None
        self._optimizer = _make_optimizer(self._networks, objective)
        self._peak_lrs = [group["lr"] for group in self._optimizer.param_groups]
        self._engine = distributed.start_engine(self._networks, self._optimizer, settings)
        return [*kernels.notes, *[_NOT_SHARED] * (config.share_prefixes and self._networks.attention is None)]

    def _choose_kernels(self) -> Kernels:
        config = self._config
        if not config.gpus:
            return Kernels()
        unset_hf_deepspeed_config()  # The check's own small model must not be sharded.
        model_config = transformers.AutoConfig.from_pretrained(self._model).get_text_config()
        return choose_kernels(config, model_config, distributed.device_of(config), distributed.dtype_of(config))

    def step(self, *offered: Experience) -> dict[str, float]:
        objective, plan = self._objective, self._optimization
        groups = objective.select(offered)
        by_group, num_minibatches = _trajectories(groups), min(objective.minibatches, len(groups))
        num_updates, whole = objective.epochs * num_minibatches, self._passes(by_group, by_group)
        step = Step(groups, self.version, num_updates == 1, partial(whole.evaluate, keep_last=num_updates == 1))
        targets = objective.targets(step)
        share = lr_share(self.version, plan.steps, plan.warmup_steps, plan.final_lr_share)
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            group["lr"] = share * peak
        totals: dict[str, float] = defaultdict(float)
        for update in range(num_updates):
            epoch, number = divmod(update, num_minibatches)
            if number == 0:
                random.Random(f"{self._seed}/{self.version}/{epoch}").shuffle(by_group)
            passes = whole if num_minibatches == 1 else self._passes(by_group[number::num_minibatches], by_group)
            losses, outputs = passes.find_gradients(targets)
            if update == 0:
                totals |= objective.review(step, outputs | targets.columns)
            totals["learner_tokens"] += passes.count_computed()
            if not math.isfinite(sum(losses.values())):
                raise InfrastructureError(f"the loss is not finite at step {self.version + 1}; try a lower lr")
            if not distributed.apply_gradients(self._engine):
                totals["skipped_updates"] += 1
            for name in (name for name in losses if not name.startswith("_")):
                totals[name] += losses[name] / num_updates
        self.version += 1
        return {**targets.metrics, **totals, "lr": share * plan.lr, "groups_trained": len(groups)}

    def evaluate(self, *groups: Experience) -> Columns:
        """The networks' outputs for every reply token, in order, on every rank."""
        by_group = _trajectories(groups)
        return self._passes(by_group, by_group).evaluate(OUTPUTS, keep_last=False)

    def score(self, token_ids: tuple[int, ...]) -> tuple[float, ...]:
        """The policy's log-probability of each token after the first, at a temperature of 1."""
        batch = collate([Trajectory(token_ids[:1], token_ids[1:], 0)], self._networks.attention, self._engine.device)
        with torch.no_grad():
            return tuple(self._engine(batch, 1.0, frozenset({"logprobs"}))["logprobs"].tolist())

    def _passes(self, chosen: list[list[Trajectory]], whole: list[list[Trajectory]]) -> Passes:
        config, attention = self._config, self._networks.attention
        everyones = divide(list(chain(*chosen)), config.token_budget, config.ranks, attention is not None)
        batches = [collate(batch, attention, self._engine.device) for batch in everyones[self._rank :: config.ranks]]
        num_tokens, num_slots = (sum(len(t.reply_ids) for group in each for t in group) for each in (chosen, whole))
        return Passes(self._engine, self._objective, batches, num_tokens, num_slots)

    def release_memory(self) -> None:
        """For a role that shares the GPU."""
        torch.cuda.empty_cache()

    @property
    def policy(self) -> Any:
        return self._networks.policy

    def weights(self) -> list[Weight]:
        return policy_weights(self._networks.policy)

    def plan_export(self) -> Export:
        frozen_since = self._num_stages if self._config.lora else None
        return Export(self.version, len(plan_chunks(self.weights())), frozen_since)

    def export_chunks(self) -> Iterator[Chunk]:
        return export_chunks(self.weights(), is_sender=self._rank == 0)

    def export_adapter(self) -> Adapter:
        return export_adapter(self.weights(), is_sender=self._rank == 0)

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
        save_policy(self._networks.policy, folder, is_writer=self._rank == 0)
        if self._rank == 0:
            load_tokenizer(self._model).save_pretrained(folder)
        self.release_memory()  # The stage is over, and an editor or a scorer may now load a model on this GPU.
        torch.distributed.barrier()

    def save_head(self, path: Path) -> None:
        """The scalar head, which with the saved model makes a reward model."""
        assert self._networks.value_head is not None
        head = {each.name: each.gather().to("cpu", copy=True) for each in policy_weights(self._networks.value_head)}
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
