"""Runs the learner's real step on the meta device, as rank 0 of its layout, and records its memory.

What is not the learner's own: the weights are not read, every expert gets as many tokens, the other ranks are like
this one, and the output head's softmax is not compiled.
"""

from unittest.mock import patch

import meta_gpu
import numpy as np
import torch
import transformers
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.modeling_utils import set_zero3_state

from repairgym.actors import sharded_loading
from repairgym.actors.collectives import RankSet
from repairgym.actors.experience import Experience, Trajectory
from repairgym.actors.learner import distributed, learner
from repairgym.actors.learner.config import LearnerConfig, ObjectiveConfig
from repairgym.actors.learner.modeling import experts, networks
from repairgym.actors.learner.modeling.kernels import Kernels
from repairgym.actors.learner.passes import Passes
from repairgym.envs import Turn


def trace_step(
    model: str, config: LearnerConfig, objective: ObjectiveConfig, groups: list[Experience]
) -> meta_gpu.MemoryTrace:
    """Traces a step on the groups. A short step comes first, in which the optimizer makes its state."""
    trace, kernels = meta_gpu.MemoryTrace(), Kernels(config.flash_attention, config.fused_kernels)
    with (
        patch.object(distributed, "join"),
        patch.object(distributed, "device_of", return_value=meta_gpu.DEVICE),
        patch.object(learner, "choose_kernels", return_value=kernels),
        patch.object(learner, "Networks", _networks),
        patch.object(networks, "load_network", _without_weights),
        patch.object(experts, "_count_rows", _even_rows),
        patch.object(RankSet, "largest", lambda _, own, __: own),
        patch.object(Passes, "_forward", _as_pass(Passes._forward, trace)),
        patch.object(Passes, "_backward", _as_pass(Passes._backward, trace)),
        trace,
    ):
        rank = learner.Learner(config, 0, ("", 0), None)
        rank.begin(model, objective, 0)
        for parameter in rank._networks.parameters():
            if parameter.requires_grad:
                parameter.register_hook(trace.exempt)
        rank.step([[0]], group(0, 2, 16, 16, 16))
        trace.restart()
        rank.step([list(range(len(groups)))], *groups)
    return trace


def group(number: int, size: int, prompt_tokens: int, own_tokens: int, sampled_tokens: int) -> Experience:
    """A group whose episodes part at their first token. The policy wrote that one and the last ones."""

    def episode(token: int) -> Trajectory:
        first = Turn("", "stop", (), (token,), (-1.0,))
        written, read = (token,) * (sampled_tokens - 1), (token,) * (own_tokens - sampled_tokens)
        return Trajectory.of([first, Turn("", "stop", read, written, (-1.0,) * len(written))], [token])

    return Experience.of(np.full(prompt_tokens, number), [episode(token) for token in range(size)])


def _as_pass(method, trace: meta_gpu.MemoryTrace):
    def traced(*arguments):
        with patch.object(trace, "is_in_pass", True):
            return method(*arguments)

    return traced


def _networks(*arguments) -> networks.Networks:
    """DeepSpeed would move the value head to a GPU in place, which torch does not allow for the meta device."""
    made = networks.Networks(*arguments)
    if made.value_head is not None:
        made.value_head.to(meta_gpu.DEVICE)
    return made


def _without_weights(model: str, dtype: torch.dtype, *, experts: tuple[int, int], **_):
    with meta_gpu.DEVICE, set_zero3_state():
        config = transformers.AutoConfig.from_pretrained(model)
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for path, layer in network.named_modules():
        for name, whole in list(layer.named_parameters(recurse=False)) if path.endswith(".experts") else ():
            own = whole.new_empty(len(whole) // experts[1], *whole.shape[1:])
            layer.register_parameter(name, torch.nn.Parameter(own))
    if is_deepspeed_zero3_enabled():
        sharder = sharded_loading._Sharder()
        for parameter in network.parameters():
            sharder.shard(parameter)
    return network


def _even_rows(chosen: torch.Tensor, num_own: int, ranks: RankSet) -> tuple[list[int], list[int], torch.Tensor]:
    counts = [len(part) for part in np.array_split(np.empty(chosen.numel(), bool), ranks.size)]
    return counts, counts, chosen.new_empty(chosen.numel())
