"""The exchanges of tensors within a set of ranks, with their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed
from torch import Tensor


@dataclass(frozen=True)
class RankSet:
    """Some ranks that work together, as one of them sees it. By default it is that rank alone."""

    size: int = 1
    index: int = 0
    group: Any = None
    """Their process group."""

    def all_to_all(self, rows: Tensor, sent: Sequence[int] = (), received: Sequence[int] = ()) -> Tensor:
        """Sends each rank its run of the rows, and joins the runs that arrive. They are equal unless counted."""
        exchanged: Tensor = _AllToAll.apply(rows, self.group, list(sent), list(received))  # type: ignore[no-untyped-call]
        return exchanged

    def add_up(self, own: Tensor) -> Tensor:
        """The sum over the ranks. Each must then compute the same loss of it, and gets its own term's gradient."""
        total = own.detach().clone()
        torch.distributed.all_reduce(total, group=self.group)
        return total + (own - own.detach())

    def largest(self, own: int, device: torch.device) -> int:
        if self.size == 1:
            return own
        number = torch.tensor(own, device=device)
        torch.distributed.all_reduce(number, torch.distributed.ReduceOp.MAX, self.group)
        return int(number)

    def concatenate(self, own: Tensor) -> Tensor:
        """All the ranks' tensors in order, with no gradient."""
        whole = own.new_empty(self.size * len(own), *own.shape[1:])
        torch.distributed.all_gather(list(whole.chunk(self.size)), own.detach().contiguous(), self.group)
        return whole


ALONE = RankSet()


class _AllToAll(torch.autograd.Function):
    """The gradient travels back by the same exchange in reverse."""

    @staticmethod
    def forward(context: Any, rows: Tensor, group: Any, sent: list[int], received: list[int]) -> Tensor:
        context.reverse = group, received, sent
        output = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        torch.distributed.all_to_all_single(output, rows.contiguous(), received or None, sent or None, group)
        return output

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad_outputs[0], *context.reverse), None, None, None  # type: ignore[no-untyped-call]
