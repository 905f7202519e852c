"""Expert parallelism: each rank of a set holds a slice of every layer's experts, and tokens travel to them.

DeepSpeed's own version replaces the layers with others, under other names, once every rank has loaded all experts. It
knows neither gpt-oss nor LoRA. This one keeps transformers' layers, which run on the slice as if it were all there is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from repairgym.actors.collectives import RankSet


def divide_experts(network: nn.Module, ranks: RankSet) -> None:
    """Routes the tokens of a network that was loaded with this rank's slice of the experts."""
    for name, module in network.named_modules():
        if name.endswith(".experts"):
            experts: Any = module
            experts.num_experts = len(next(experts.parameters()))
            experts.forward = partial(_forward, experts.forward, experts.num_experts, ranks)
            for parameter in experts.parameters():
                parameter.expert_ranks = ranks


def _forward(
    own_experts: Callable[..., Tensor], num_own: int, ranks: RankSet, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """`chosen` and `weights` are the router's, as [tokens, experts for each token]."""
    order = chosen.flatten().argsort(stable=True)
    sent, received, expert_of_row = _count_rows(chosen, num_own, ranks)
    rows = ranks.all_to_all(hidden.index_select(0, order // chosen.shape[1]), sent, received)
    # One more row keeps the layer in the graph of a rank that is sent nothing, since its backward pass is collective.
    rows, expert_of_row = pad(rows, (0, 0, 0, 1)), pad(expert_of_row, (0, 1))[:, None]
    outputs = own_experts(rows, expert_of_row, torch.ones_like(expert_of_row, dtype=weights.dtype))[:-1]
    returned = ranks.all_to_all(outputs, received, sent).index_select(0, order.argsort())
    by_token: Tensor = returned.unflatten(0, chosen.shape)
    return (by_token * weights[:, :, None]).sum(1).to(hidden.dtype)


def _count_rows(chosen: Tensor, num_own: int, ranks: RankSet) -> tuple[list[int], list[int], Tensor]:
    """How many rows go to each rank and come from each, and which of this rank's experts each that comes is for."""
    going = chosen.new_zeros(ranks.size * num_own).index_add_(0, chosen.flatten(), torch.ones_like(chosen.flatten()))
    coming = ranks.all_to_all(going)
    sent, received = torch.stack([going, coming]).unflatten(1, (ranks.size, num_own)).sum(2).tolist()
    return sent, received, torch.repeat_interleave(coming, output_size=sum(received)) % num_own
