"""One DeepSpeed rank, which trains on its own share of each step. It needs no Ray."""

import contextlib
import gc
import logging
import math
import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from socket import socket
from typing import Any

import torch
import torch.distributed
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers.integrations import HfDeepSpeedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from repairgym.actors.chunks import Adapter, Chunk, array_of
from repairgym.actors.experience import Experience, Trajectory
from repairgym.actors.learner import distributed
from repairgym.actors.learner.checkpoints import local_checkpoint
from repairgym.actors.learner.config import LearnerConfig, ObjectiveConfig, PolicyGradient, RankingConfig
from repairgym.actors.learner.layout import check_layout
from repairgym.actors.learner.modeling.kernels import Kernels, choose_kernels
from repairgym.actors.learner.modeling.networks import Networks
from repairgym.actors.learner.objectives.comparisons import Dpo, Ranking
from repairgym.actors.learner.objectives.losses import lr_share
from repairgym.actors.learner.objectives.objective import Objective, Step
from repairgym.actors.learner.objectives.plugins import try_plugins
from repairgym.actors.learner.objectives.policy_gradient import Grpo, Ppo
from repairgym.actors.learner.packing import Columns, Row, collate
from repairgym.actors.learner.passes import Passes
from repairgym.actors.learner.rank_batches import Part
from repairgym.actors.learner.saving import save_adapter, save_policy
from repairgym.actors.learner.weights import Weight, plan_chunks, policy_weights
from repairgym.common import cache_folder, is_remote, local_copy, writable
from repairgym.common.errors import InfrastructureError, InputError, as_input_error
from repairgym.envs import Turn
from repairgym.rewards import HEAD_FILE
from repairgym.rewards.loading.tokenizer import load_tokenizer
from repairgym.rewards.loading.transformers_setup import set_up_transformers

_TAG = "state"
_OBJECTIVES: dict[str, type[Objective]] = {"sft": Objective, "dpo": Dpo, "ppo": Ppo, "grpo": Grpo, "ranking": Ranking}
_NOT_SHARED = "This model cannot share a prompt between samples exactly, so each has a row and logits of its own."


class Learner:
    """Trains a model. Every method is collective: all ranks call it, in the same order."""

    def __init__(
        self,
        config: LearnerConfig,
        rank: int,
        address: tuple[str, int],
        listener: socket | None,
        context_tokens: int | None = None,
    ) -> None:
        self._config, self._rank, self._context_tokens = config, rank, context_tokens
        self._engine: Any = None
        self._networks: Networks
        self._optimizer: torch.optim.Optimizer
        self._sharded_loading: Any = None
        self._num_stages = 0
        self.version = 0
        """The number of steps taken in this stage."""
        set_up_transformers(on_gpu=config.gpus > 0)
        logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # peft imports it, and it warns of optional kernels.
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # That is so in the reference pass.
        warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed makes those calls.
        distributed.join(config, rank, address, listener)

    def begin(self, model: str, objective: ObjectiveConfig, seed: int) -> list[str]:
        """Starts a stage from a model's name or folder. Returns a note on each fast path that cannot be used."""
        if self._engine is not None:
            self._engine.destroy()
            del self._networks, self._optimizer
            self._engine = self._sharded_loading = None
            gc.collect()
        self._source, self._model, self._optimization, self.version = model, local_copy(model), objective, 0
        self._objective = _OBJECTIVES[objective.kind](objective)
        self._num_stages += 1
        config, settings = self._config, distributed.deepspeed_settings(self._config, objective)
        with as_input_error(f"cannot load the model {model}", OSError, ValueError):
            check_layout(config, self._model_config())
            kernels = self._choose_kernels()
            self._sharded_loading = HfDeepSpeedConfig(settings)  # While it lives, ZeRO-3 models are loaded in shards.
            torch.manual_seed(seed)
            self._networks = Networks(self._model, config, self._objective.needs, kernels, self._context_tokens)
            if isinstance(objective, RankingConfig) and objective.keep_head:
                assert self._networks.value_head is not None
                self._networks.value_head.load_state_dict(load_file(Path(self._model, HEAD_FILE)))
        self._optimizer = _make_optimizer(self._networks, objective, self._objective)
        self._peak_lrs = [group["lr"] for group in self._optimizer.param_groups]
        self._engine = distributed.start_engine(self._networks, self._optimizer, settings)
        notes = list(kernels.notes)
        if config.share_prefixes and self._networks.attention is None:
            notes.append(_NOT_SHARED)
        return notes

    def try_plugins(self, objective: PolicyGradient, group_size: int) -> None:
        try_plugins(objective, group_size, distributed.device_of(self._config))

    def _choose_kernels(self) -> Kernels:
        config = self._config
        if not config.gpus:
            return Kernels()
        unset_hf_deepspeed_config()  # The check's own small model must not be sharded.
        return choose_kernels(config, self._model_config(), distributed.device_of(config), distributed.dtype_of(config))

    def _model_config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self._model).get_text_config()

    def step(
        self, updates: list[list[int]], *groups: Experience, parts: Mapping[int, Part] | None = None
    ) -> dict[str, float]:
        """Trains on this rank's groups, as its `RankBatch` says. The metrics cover all ranks."""
        parts, whole_groups = parts or {}, _rows(groups)
        own_groups = [
            [rows[n] for n in parts[at].episodes] if at in parts else rows for at, rows in enumerate(whole_groups)
        ]
        whole, is_one_update = self._passes(chain(*own_groups)), len(updates) == 1
        if not whole.size.num_tokens:  # Every episode is masked.
            self.version += 1
            return {"groups_trained": 0}
        evaluate = partial(whole.evaluate, keep_last=is_one_update)
        collective = (evaluate, whole.all_sum, self._logprobs_of)
        step = Step(own_groups, whole_groups, parts, whole.size.num_tokens, self.version, is_one_update, *collective)
        targets = self._objective.prepare(step)
        lr = self._set_learning_rates()
        num_groups = len(groups) - sum(0 not in part.episodes for part in parts.values())  # Each counts on one rank.
        totals: dict[str, float] = defaultdict(float, step.all_sum({"groups_trained": num_groups}))
        is_split = any(distributed.from_all_ranks(len(updates[0]) < len(groups)))
        for number, chosen in enumerate(updates):
            passes = self._passes(row for at in chosen for row in own_groups[at]) if is_split else whole
            losses, statistics = passes.forward_backward(targets, measure=is_one_update)
            if number == 0:
                totals |= self._objective.compute_metrics(statistics | targets.statistics, step.num_tokens)
            totals["learner_tokens"] += statistics["learner_tokens"]
            if not math.isfinite(sum(losses.values())):
                raise InfrastructureError(f"the loss is not finite at step {self.version + 1}; try a lower lr")
            norm = distributed.apply_gradients(self._engine)
            if norm is None:
                totals["skipped_updates"] += 1
            else:
                totals["grad_norm"] = max(totals["grad_norm"], norm)
            for name, loss in losses.items():
                if not name.startswith("_"):
                    totals[name] += loss / len(updates)
        self.version += 1
        counts = {name: int(totals[name]) for name in ("groups_trained", "learner_tokens")}
        return {**targets.metrics, **totals, **counts, "lr": lr}

    def _set_learning_rates(self) -> float:
        """Moves every learning rate along the schedule, and returns the policy's."""
        plan = self._optimization
        share = lr_share(self.version, plan.steps, plan.warmup_steps, plan.final_lr_share)
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            is_frozen = self.version < group.get("first_step", 0)
            group["lr"] = 0.0 if is_frozen else share * peak
        return share * plan.lr

    def _logprobs_of(self, rows: Sequence[Row]) -> Iterator[tuple[list[Row], Columns]]:
        return self._passes(rows).evaluate(["logprobs"], keep_last=False)

    def score(self, token_ids: tuple[int, ...]) -> tuple[float, ...]:
        """The policy's log-probability of each token after the first, at a temperature of 1."""
        [rows] = _rows([Experience.of(token_ids[:1], [Trajectory.of([Turn("", action_ids=token_ids[1:])])])])
        batch = collate(rows, self._networks.attention, self._engine.device)
        with torch.no_grad():
            return tuple(self._engine(batch, 1.0, frozenset({"logprobs"}))["logprobs"].tolist())

    def _passes(self, rows: Iterable[Row]) -> Passes:
        return Passes(self._engine, self._objective, list(rows), self._config.token_budget, self._networks.attention)

    def release_memory(self) -> None:
        """Frees cached GPU memory, for a role that shares the GPU."""
        torch.cuda.empty_cache()

    @property
    def policy(self) -> Any:
        return self._networks.policy

    def weights(self) -> list[Weight]:
        return policy_weights(self._networks.policy)

    @property
    def frozen_since(self) -> int | None:
        """As in `Weights`."""
        return self._num_stages if self._config.lora else None

    def export_chunks(self) -> Iterator[Chunk]:
        """Yields the weights without the adapter. All ranks gather them, but only rank 0's chunks hold anything."""
        for chunk in plan_chunks(self.weights()):
            tensors = {weight.name: weight.gather() for weight in chunk}
            yield {name: array_of(tensor) for name, tensor in tensors.items() if self._rank == 0}

    def export_adapter(self) -> Adapter:
        factors = {weight.name: weight.factors() for weight in self.weights() if weight.adapter is not None}
        return {name: (array_of(left), array_of(right)) for name, (left, right) in factors.items() if self._rank == 0}

    def save_checkpoint(self, location: str) -> None:
        """Saves the training state, also to object storage. Frozen weights are left out, as `begin` loads them."""
        state = {"repairgym": {"version": self.version, "objective": self._objective.state}}
        with _saving_to(location) as folder:
            (folder / _TAG).mkdir(parents=True, exist_ok=True)  # DeepSpeed makes it on rank 0's disk alone.
            self._engine.save_checkpoint(str(folder), _TAG, state, save_latest=False, exclude_frozen_parameters=True)

    def load_checkpoint(self, location: str) -> None:
        with local_checkpoint(location, self._rank) as folder:
            if (saved := distributed.load_checkpoint(self._engine, folder, _TAG)) is None:
                raise InputError(f"the checkpoint in {location} cannot be read")
        self.version, self._objective.state = saved["repairgym"]["version"], saved["repairgym"]["objective"]

    def save_model(self, location: str) -> None:
        """Saves the policy in Hugging Face's format, with its tokenizer."""
        with _saving_to(location) as folder:
            save_policy(self._networks.policy, folder, is_writer=self._rank == 0)
            if self._rank == 0:
                load_tokenizer(self._model).save_pretrained(folder)
            self.release_memory()  # The stage is over, and an editor or a scorer may now load a model on this GPU.
            torch.distributed.barrier()

    def save_adapter(self, location: str) -> None:
        """Saves the LoRA adapter in peft's format. Its base is the model that the stage began with."""
        with _saving_to(location) as folder:
            save_adapter(self._networks.policy, self._source, folder, is_writer=self._rank == 0)
            torch.distributed.barrier()

    def save_head(self, location: str) -> None:
        """Saves the scalar head, which turns the model saved in that folder into a reward model."""
        assert self._networks.value_head is not None
        head = {each.name: each.gather().to("cpu", copy=True) for each in policy_weights(self._networks.value_head)}
        with _saving_to(location) as folder:
            if self._rank == 0:
                save_file(head, folder / HEAD_FILE)
            torch.distributed.barrier()


@contextlib.contextmanager
def _saving_to(location: str) -> Iterator[Path]:
    try:
        with writable(location) as folder:
            yield folder
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError, SafetensorError) as error:  # torch reports a full disk as a failed assertion.
        disk = cache_folder() if is_remote(location) else Path(location)
        existing = next(path for path in (disk, *disk.parents) if path.exists())
        free = f"{shutil.disk_usage(existing).free >> 20} MB are free on its disk"
        raise InfrastructureError(f"cannot save to {location} ({free}): {error}") from None


def _rows(groups: Sequence[Experience]) -> list[list[Row]]:
    return [[Row(group.prompt_ids, trajectory) for trajectory in group.trajectories] for group in groups]


def _make_optimizer(networks: Networks, config: ObjectiveConfig, objective: Objective) -> torch.optim.Optimizer:
    groups: dict[tuple[tuple[str, Any], ...], list[torch.Tensor]] = defaultdict(list)
    for name, parameter in networks.named_parameters():
        experts = distributed.expert_group_of(parameter)
        if parameter.requires_grad:
            is_matrix = len(getattr(parameter, "ds_shape", parameter.shape)) > 1
            is_policy = name.startswith("policy.")
            own = {
                "lr": config.lr if is_policy else objective.critic_lr,
                "weight_decay": config.weight_decay if is_matrix else 0.0,
                "first_step": objective.frozen_steps if is_policy else 0,
                **experts,
            }
            groups[tuple(own.items())].append(parameter)
    settings = [{"params": members, **dict(own)} for own, members in groups.items()]
    if config.optimizer == "sgd":
        return torch.optim.SGD(settings)
    return torch.optim.AdamW(settings, betas=(0.9, 0.95), fused=True)
