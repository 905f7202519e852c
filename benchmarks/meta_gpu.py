"""Lets torch's meta device stand in for one rank's GPU. Its tensors have shapes and no data, so they cost nothing.

Tensors on the host are real, so the code that plans a step runs as it always does.
"""

import gc
import linecache
import os
import sys
import weakref
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import accumulate
from types import FrameType

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("meta")
_aten = torch.ops.aten
_MAY_INDEX_FROM_HOST = (_aten.index.Tensor, _aten.index_put_.default, _aten.index_put.default)


class WrongDevice(RuntimeError):
    """An operation was given tensors from both the host and the GPU."""


@dataclass
class Block:
    """One allocation on the GPU."""

    size: int
    place: str
    """The line of code that asked for it."""
    is_activation: bool


class MemoryTrace(TorchDispatchMode):
    """Records every allocation and release on the meta device, and refuses what a GPU would refuse.

    What is read back from the device is 1.0, or else 0, as for a step with no overflow.
    """

    def __init__(self) -> None:
        super().__init__()
        self.is_in_pass = False
        """While it is set, whatever DeepSpeed's own code does not allocate is an activation."""
        self._blocks: dict[int, Block] = {}
        self._events: list[tuple[Block, int]] = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = {name: value for name, value in (options or {}).items() if name != "pin_memory"}
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        is_transfer = operation.namespace == "c10d" and "barrier" not in operation.name()
        if is_transfer and not all(each.is_meta for each in tensors):
            raise WrongDevice(f"{operation} was given a tensor on the host, which NCCL refuses, at {_place(_caller())}")
        if any(each.is_meta for each in tensors):
            if operation is _aten._local_scalar_dense.default:
                return _read_back(torch.empty((), dtype=arguments[0].dtype)).item()
            if operation is _aten._to_copy.default and options.get("device", DEVICE) != DEVICE:
                return _read_back(torch.empty(arguments[0].shape, dtype=options.get("dtype") or arguments[0].dtype))
            if operation is _aten.copy_.default:
                return arguments[0] if arguments[0].is_meta else _read_back(arguments[0])
            _check_devices(operation, tensors)
        result = operation(*arguments, **options)
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.is_meta:
                self._record(each.untyped_storage())
        return result

    def restart(self) -> None:
        """Forgets all but what is alive now."""
        gc.collect()
        self._events = [(block, 1) for block in self._blocks.values()]

    def exempt(self, tensor: torch.Tensor) -> None:
        """Says that a tensor, such as a weight's gradient, is no activation."""
        self._blocks[tensor.untyped_storage()._cdata].is_activation = False

    def at_peak(self, *, of_activations: bool = False) -> list[Block]:
        """The blocks that were alive when they, or the activations among them, took the most memory."""
        events = [(block, sign) for block, sign in self._events if block.is_activation or not of_activations]
        levels = list(accumulate(block.size * sign for block, sign in events))
        before = events[: levels.index(max(levels)) + 1]
        freed = {id(block) for block, sign in before if sign < 0}
        return [block for block, _ in before if id(block) not in freed]

    def _record(self, storage: torch.UntypedStorage) -> None:
        if storage._cdata in self._blocks:
            return
        frame = _caller()
        path, function = frame.f_code.co_filename, frame.f_code.co_name
        is_deepspeeds = "/deepspeed/" in path and function not in ("forward", "backward")
        # DeepSpeed also keeps some shapes on the meta device on purpose.
        is_shape = is_deepspeeds and '"meta"' in linecache.getline(path, frame.f_lineno)
        block = Block(0 if is_shape else storage.nbytes(), _place(frame), self.is_in_pass and not is_deepspeeds)
        self._blocks[storage._cdata] = block
        self._events.append((block, 1))
        weakref.finalize(storage, self._release, storage._cdata)

    def _release(self, key: int) -> None:
        self._events.append((self._blocks.pop(key), -1))


def _check_devices(operation, tensors: list[torch.Tensor]) -> None:
    """As on a GPU, a scalar may come from the host, and so may the indices into a tensor."""
    if operation in _MAY_INDEX_FROM_HOST and tensors[0].is_meta:
        tensors = [each for each in tensors if each.is_floating_point()]
    if any(each.dim() and not each.is_meta for each in tensors):
        raise WrongDevice(f"{operation} was given tensors on both the host and the GPU, at {_place(_caller())}")


def _read_back(tensor: torch.Tensor) -> torch.Tensor:
    """A large tensor is only being stored on the host. It is left unwritten, so that it takes no memory there."""
    return tensor.fill_(tensor.is_floating_point()) if tensor.dim() < 2 and tensor.numel() < 1 << 22 else tensor


def _caller() -> FrameType:
    """The innermost frame outside torch and this file."""
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _place(frame: FrameType) -> str:
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}"


def start_rank(num_ranks: int) -> None:
    """Makes this process rank 0 for good, with the meta device as DeepSpeed's accelerator."""
    os.environ.update(RANK="0", WORLD_SIZE=str(num_ranks), LOCAL_RANK="0", LOCAL_SIZE="1", DS_ACCELERATOR="cpu")
    import deepspeed
    import torch.distributed._tools.fake_collectives
    from deepspeed.accelerator import get_accelerator
    from torch.testing._internal.distributed.fake_pg import FakeStore

    accelerator = get_accelerator()
    accelerator.device_name = accelerator.current_device_name = lambda *_: DEVICE.type
    accelerator.on_accelerator = lambda tensor: tensor.is_meta
    accelerator.available_memory = lambda *_: 1 << 40
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.Tensor.is_cuda = property(lambda tensor: tensor.is_meta)
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    sys.modules["torch.optim.adam"]._device_dtype_check_for_fused = lambda _: None
    deepspeed.runtime.zero.partitioned_param_coordinator.assert_ints_same_as_other_ranks = lambda _: None
    deepspeed.runtime.zero.linear._get_autocast_device_type = lambda _: "cpu"
    torch.distributed.all_gather_object = _gather_copies
    torch.distributed.init_process_group("meta:fake,cpu:fake", store=FakeStore(), rank=0, world_size=num_ranks)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, verbose=False)


def _gather_copies(gathered: list, own: object, group: object = None) -> None:
    """Every rank is taken to have what this one has."""
    gathered[:] = [own] * len(gathered)


def skip_triton_kernels() -> bool:
    """Returns whether Liger is installed. It then allocates and saves its tensors, and launches nothing."""
    if find_spec("liger_kernel") is None:
        return False
    from triton.runtime.jit import KernelInterface

    KernelInterface.__getitem__ = lambda *_: lambda *_, **__: None
    return True
