"""Lets vLLM's own transfer of weights run on a CPU. Only the wire and the calls to CUDA are replaced."""

from types import SimpleNamespace

import torch

SHARED_BUFFERS = []


class _StoreBroadcast:
    """Broadcasts through the TCP store at which NCCL's ranks meet."""

    def __init__(self, group, device):
        self._group = group

    def broadcast(self, tensor, src, stream):
        received = self._group.broadcast(tensor.detach().clone(), src)
        if self._group.rank != src:
            assert (received.shape, received.dtype) == (tensor.shape, tensor.dtype)
            tensor.copy_(received)

    def destroy(self):
        self._group = None


def _share(buffer):
    SHARED_BUFFERS.append(buffer)
    return None, (len(SHARED_BUFFERS) - 1, *[None] * 14)


def replace_cuda(set_attribute=setattr):
    from vllm.distributed.device_communicators import pynccl
    from vllm.distributed.weight_transfer import packed_tensor

    def empty(*sizes, device=None, **options):
        return plain_empty(*sizes, device="cpu" if device == "cuda" else device, **options)

    plain_empty = torch.empty
    for owner, name, replacement in [
        (pynccl, "PyNcclCommunicator", _StoreBroadcast),
        (packed_tensor, "reduce_tensor", _share),
        (torch.multiprocessing.reductions, "rebuild_cuda_tensor", lambda number, *_: SHARED_BUFFERS[number]),
        (torch, "empty", empty),
        (torch.cuda, "current_stream", lambda *_: SimpleNamespace(synchronize=lambda: None)),
        (torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="the GPU")),
        *((torch.cuda, name, lambda *_: None) for name in ("set_stream", "synchronize", "ipc_collect")),
        *((torch.accelerator, name, lambda: 0) for name in ("current_device_index", "synchronize")),
    ]:
        set_attribute(owner, name, replacement)
