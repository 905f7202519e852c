"""The learner's memory estimate against a trace of its real step, on models that are cut down to a few layers."""

import json
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from published_models import save_configurations
from transformers import AutoConfig

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
DENSE, MIXTURE = "Qwen/Qwen3-8B", "Qwen/Qwen3-Coder-30B-A3B-Instruct"


@pytest.fixture
def meta_gpu(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return import_module("meta_gpu")


@pytest.fixture
def trace(tmp_path):
    """Runs the benchmark in a process of its own, after the statements in `before`."""
    save_configurations(tmp_path)

    def run(case, model, layers, *overrides, before=""):
        config = AutoConfig.from_pretrained(tmp_path / model)
        config.update({"num_hidden_layers": layers, "layer_types": ["full_attention"] * layers})
        config.save_pretrained(tmp_path / "short")
        code = f"import tracing\n{before}\ntracing.main()"
        command = [sys.executable, "-c", code, case, f"model={tmp_path / 'short'}", *overrides]
        return subprocess.run(command, cwd=BENCHMARKS, capture_output=True, text=True, check=False)

    return run


def test_the_peak_counts_each_storage_once_and_only_while_it_lives(meta_gpu):
    with meta_gpu.MemoryTrace() as memory:
        kept = torch.empty(1000, device=meta_gpu.DEVICE)
        for _ in range(3):
            kept.view(10, 100).double()
    assert sorted(block.size for block in memory.at_peak()) == [4000, 8000]


def test_only_scalars_and_indices_may_come_from_the_host(meta_gpu):
    with meta_gpu.MemoryTrace():
        on_gpu = torch.empty(4, device=meta_gpu.DEVICE)
        assert (on_gpu * torch.tensor(2.0))[torch.tensor([0, 1])].shape == (2,)
        with pytest.raises(meta_gpu.WrongDevice, match=r"test_tracing\.py"):
            on_gpu.index_select(0, torch.tensor([0, 1]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "model", "layers"),
    [
        ("1.5b-full", DENSE, 3),
        ("8b-128k-frugal", DENSE, 2),
        ("30b-64k", MIXTURE, 3),
        ("32b-ppo", DENSE, 12),  # It has more weights than ZeRO-3 should ever hold gathered.
    ],
)
def test_the_estimate_is_within_15_percent_of_the_trace(case, model, layers, trace):
    result = trace(case, model, layers, "--places")
    assert result.returncode == 0, result.stdout + result.stderr
    figures = json.loads(result.stdout.splitlines()[-1])
    assert figures["estimated"] == pytest.approx(figures["traced"], rel=0.15)
    assert figures["estimated_activations"] == pytest.approx(figures["traced_activations"], rel=0.15)


@pytest.mark.slow
def test_a_tensor_that_the_learner_leaves_on_the_host_is_found(trace):
    fault = """
import dataclasses
from repairgym.actors.learner import packing, passes

def collate(*arguments):
    batch = packing.collate(*arguments)
    return dataclasses.replace(batch, targets=batch.targets.cpu())

passes.collate = collate
"""
    result = trace("8b-128k", DENSE, 1, before=fault)
    assert result.returncode == 1
    assert "tensors on both the host and the GPU, at modeling/head.py" in result.stderr
