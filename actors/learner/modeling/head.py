"""Log-probabilities of chosen tokens, from one slice of the vocabulary at a time. The full logits never exist."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 20, 1 << 26
_MIN_WIDTH = 512


class ChunkedHead(nn.Module):
    """An output head that shares the model's own weight. It is a module so that ZeRO-3 gathers that once a pass.

    If it `is_fused`, torch's compiler joins the softmax's operations, which would each read and write the logits.
    """

    def __init__(self, weight: nn.Parameter, is_fused: bool = False) -> None:
        super().__init__()
        self.weight = weight
        self._softmax = _fused_softmax() if is_fused else (_log_sums, _logit_gradients)

    def forward(self, hidden: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """For each target, its float32 log-probability after `hidden[row]`."""
        logprobs: Tensor = _Logprobs.apply(hidden, self.weight, rows, targets, temperature, self._softmax)  # type: ignore[no-untyped-call]
        return logprobs


@cache
def _fused_softmax() -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """The work on a slice of the logits, forward and backward."""
    compiler = torch.compile(dynamic=True, options={"compile_threads": 1})
    return compiler(_log_sums), compiler(_logit_gradients)


def _log_sums(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).logsumexp(1)


def _logit_gradients(
    logits: Tensor, temperature: float, lse: Tensor, by_row: Tensor, indices: Tensor, by_target: Tensor
) -> Tensor:
    gradients = (logits.float() / temperature).sub_(lse[:, None]).exp_().mul_(-by_row[:, None])
    gradients.view(-1).index_add_(0, indices, by_target)
    return gradients.to(logits.dtype)


class _Logprobs(torch.autograd.Function):
    """The output head and the log-softmax together. The backward pass computes each slice of the logits again."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        hidden, weight, rows, targets, context.temperature, (log_sums, context.gradients) = arguments
        chosen, lses = torch.zeros_like(targets, dtype=hidden.dtype), []
        for part, logits in _slices(hidden, weight):
            indices, is_here = _locate(part, rows, targets)
            chosen = torch.where(is_here, logits.view(-1)[indices], chosen)
            lses.append(log_sums(logits, context.temperature))
        lse = torch.stack(lses).logsumexp(0)
        context.save_for_backward(hidden, weight, rows, targets, lse)
        logprobs: Tensor = chosen.float() / context.temperature - lse[rows]
        return logprobs

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, targets, lse = context.saved_tensors
        by_target = grad_outputs[0] / context.temperature
        by_row = torch.zeros_like(lse).index_add_(0, rows, by_target)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if context.needs_input_grad[1] else None
        for part, logits in _slices(hidden, weight):
            indices, is_here = _locate(part, rows, targets)
            grads = context.gradients(logits, context.temperature, lse, by_row, indices, by_target * is_here)
            grad_hidden += grads @ weight[part]
            if grad_weight is not None:
                torch.mm(grads.T, hidden, out=grad_weight[part])
        return grad_hidden.to(hidden.dtype), grad_weight, None, None, None, None


def _slices(hidden: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    width = max((_GPU_ELEMENTS if hidden.is_cuda else _CPU_ELEMENTS) // len(hidden) // _MIN_WIDTH, 1) * _MIN_WIDTH
    for start in range(0, len(weight), width):
        part = slice(start, min(start + width, len(weight)))
        yield part, hidden @ weight[part].T


def _locate(part: slice, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each target's index in the slice's flat logits, and whether it is in this slice at all."""
    columns = targets.clamp(part.start, part.stop - 1)
    return rows * (part.stop - part.start) + columns - part.start, columns == targets
