"""What the learner does on a GPU, as far as a CPU can show it. Liger's kernels run in Triton's interpreter."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from flash_on_cpu import flash_on_cpu
from liger_on_cpu import fused_kernels_for, use_interpreter
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from repairgym.actors.learner.config import GrpoConfig, PpoConfig, SftConfig
from repairgym.actors.learner.learner import Learner
from repairgym.actors.learner.modeling import head
from repairgym.actors.learner.modeling.kernels import Kernels
from repairgym.actors.learner.passes import Passes
from support import take_step, uneven_groups


class Waits(TorchDispatchMode):
    """Counts the operations whose result the host must wait for. `Copies` adds those that never reach an operator."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        has_mask = operator.__name__.startswith("index") and any(
            getattr(index, "dtype", None) == torch.bool for index in torch.utils._pytree.tree_leaves(arguments[1:2])
        )
        needs_values = torch.Tag.data_dependent_output in operator.tags
        has_unknown_shape = torch.Tag.dynamic_output_shape in operator.tags and "index" not in operator.__name__
        Waits.count += has_mask or needs_values or has_unknown_shape
        return operator(*arguments, **options or {})


class Copies(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        Waits.count += getattr(function, "__name__", "") in ("tolist", "cpu", "numpy", "tensor")
        return function(*arguments, **options or {})


@pytest.mark.parametrize("objective", [SftConfig(steps=9), PpoConfig(steps=9, epochs=2), GrpoConfig(steps=9)])
def test_the_host_never_waits_between_the_micro_batches_of_a_window(objective, new_learner, tiny_model, monkeypatch):
    def forward_backward(self, *arguments, **options):
        self._collate(*self._windows)
        with Waits(), Copies():
            return plain(self, *arguments, **options)

    plain, counts = Passes.forward_backward, []
    monkeypatch.setattr(Passes, "forward_backward", forward_backward)
    monkeypatch.setattr(Learner, "_choose_kernels", lambda _: Kernels(flash_attention=True))
    with flash_on_cpu():
        for budget in (4096, 64):
            Waits.count = 0
            take_step(new_learner(tiny_model, objective, micro_batch_tokens=budget), *uneven_groups(tiny_model))
            counts.append(Waits.count)
    assert counts[0] == counts[1] > 0


def test_without_liger_or_a_compiler_the_models_own_layers_are_used_with_a_note(new_learner, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", None)
    monkeypatch.setattr(torch, "compile", lambda **_: 1 / 0)
    monkeypatch.setattr(head, "_fused_softmax", head._fused_softmax.__wrapped__)
    kernels = fused_kernels_for("qwen3", tmp_path)
    assert not kernels.fused_head
    assert kernels.notes[1].startswith("The fused head failed its check")
    assert not kernels.fused
    assert kernels.notes[0].startswith("Liger failed its check, so the model's own slower layers are used")
    assert take_step(new_learner(str(tmp_path), SftConfig(steps=1)), *uneven_groups(tmp_path))["loss"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_head_equals_a_plain_log_softmax(dtype, monkeypatch):
    monkeypatch.setattr(head, "_CPU_ELEMENTS", 1)  # The vocabulary is then three slices.
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(1300, 16, dtype=dtype) / 2)
    for num_rows, temperature in [(30, 0.7), (11, 1.3)]:
        hidden = torch.randn(num_rows, 16, dtype=dtype, requires_grad=True)
        rows, targets = torch.randint(num_rows, (50,)), torch.randint(1300, (50,))
        fused = head.ChunkedHead(weight, is_fused=True)(hidden, rows, targets, temperature)
        plain = (hidden.double() @ weight.double().T / temperature).log_softmax(1)[rows, targets].float()
        scales = torch.randn(50)
        results = [(each, *torch.autograd.grad(each, (hidden, weight), scales)) for each in (fused, plain)]
        for ours, theirs in zip(*results, strict=True):
            assert (ours - theirs).norm() < (1e-5 if dtype == torch.float32 else 2e-2) * theirs.norm()


@pytest.fixture(scope="module")
def interpreted():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_interpreter) as process:
        yield lambda *arguments, **options: process.submit(fused_kernels_for, *arguments, **options).result()


@pytest.mark.vllm  # Triton and Liger are in vLLM's environment.
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_moe", "qwen3_5", "gpt_oss"])
def test_ligers_kernels_pass_the_check_at_start_up(architecture, interpreted, tmp_path):
    assert interpreted(architecture, tmp_path) == Kernels(fused=True, fused_head=True)


@pytest.mark.vllm
def test_a_fused_kernel_that_is_wrong_is_left_out(interpreted, tmp_path):
    assert "its results were off by" in interpreted("qwen3", tmp_path, is_wrong=True).notes[0]
