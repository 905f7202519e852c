"""A machine's driver, compiler and headers are checked by `doctor`, `train` and the set-up, with a fake nvidia-smi."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from repairgym.jobs.cli import doctor
from repairgym.jobs.resources import drivers
from support import run_command

NVIDIA_SMI = """case $1 in
  --query-gpu=name,memory.total,compute_cap) echo "NVIDIA H100 80GB HBM3, 81559, 9.0" ;;
  --query-gpu=*) exit 2 ;;
  *) echo "| NVIDIA-SMI {driver}      Driver Version: {driver}      CUDA Version: {cuda}     |" ;;
esac"""
CUDA_TORCH = """import importlib.metadata as metadata, runpy
run_path, version = runpy.run_path, metadata.version
runpy.run_path = lambda path: run_path(path) | {"cuda": "13.0"}
metadata.version = lambda name: version(name).removesuffix("+cpu")
"""
"""As a sitecustomize.py, it makes each process take the installed torch for the CUDA build."""
OLD = {"driver": "550.144.03", "cuda": "12.4"}
TOO_OLD = "NVIDIA driver 550.144.03 supports CUDA up to 12.4, but the installed torch is built for CUDA 13.0"


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives the processes that a test starts a driver, and torch's CUDA build."""
    (tmp_path / "sitecustomize.py").write_text(CUDA_TORCH)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return lambda **versions: program(tmp_path / "nvidia-smi", NVIDIA_SMI.format(**versions))


@pytest.mark.parametrize(
    ("driver", "cuda", "needed", "remedy"),
    [
        ("550.144.03", "12.4", "13.0", "driver 580 or later"),
        ("470.57.02", "11.4", "12.8", "driver 525 or later"),
        ("580.65.06", "13.0", "14.0", "a later driver"),
        ("580.65.06", "13.0", "13.2", None),
        ("535.104.05", "13.0", "13.0", None),  # With NVIDIA's compatibility package.
        ("550.144.03", "12.4", None, None),
    ],
)
def test_the_driver_must_support_torchs_major_version_of_cuda(install, monkeypatch, driver, cuda, needed, remedy):
    install(driver=driver, cuda=cuda)
    monkeypatch.setattr(drivers, "torch_cuda_version", lambda: needed)
    problem = drivers.driver_problem()
    assert problem is None if remedy is None else driver in problem and remedy in problem


def test_torchs_version_of_cuda_is_read_without_importing_it():
    code = "import sys; from repairgym.jobs.resources.drivers import torch_cuda_version as read\n"
    code += "found = read(); assert 'torch' not in sys.modules; import torch; assert found == torch.version.cuda"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_driver_that_does_not_answer_is_named(install, tmp_path):
    program(tmp_path / "nvidia-smi", "echo Failed to initialize NVML: Driver/library version mismatch; exit 18")
    [finding] = doctor._gpus()
    assert not finding.works and "version mismatch" in finding.detail


def test_triton_needs_a_compiler_and_pythons_headers(monkeypatch, tmp_path):
    assert drivers.triton_problem() is None
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert f"{tmp_path}/Python.h" in drivers.triton_problem()
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "a C compiler" in drivers.triton_problem()


def test_linear_attention_must_import_and_not_only_be_installed(install, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "_version", lambda _: None)
    assert "flash-linear-attention is not installed" in doctor._linear_attention().detail
    monkeypatch.setattr(doctor, "_version", lambda _: "1.0")
    (tmp_path / "fla/ops").mkdir(parents=True)
    (tmp_path / "fla/__init__.py").touch()
    (kernels := tmp_path / "fla/ops/gated_delta_rule.py").write_text("raise ImportError('no Triton')")
    assert not (finding := doctor._linear_attention()).works and finding.detail.endswith("ImportError: no Triton")
    kernels.write_text("def chunk_gated_delta_rule(): pass")
    assert doctor._linear_attention().works


@pytest.mark.slow
def test_doctor_fails_on_an_old_driver_or_without_a_compiler(install, monkeypatch):
    install(**OLD)
    result = run_command("doctor")
    assert result.returncode == 3 and f"FAIL {'GPUs':22}{TOO_OLD}" in result.stdout
    install(driver="580.65.06", cuda="13.0")
    result = run_command("doctor")
    assert result.returncode == 0 and "ok     Triton" in result.stdout and "Linear attention" in result.stdout
    monkeypatch.setenv("CC", "no-such-compiler")
    result = run_command("doctor")
    assert result.returncode == 3 and "FAIL   Triton" in result.stdout


@pytest.mark.slow
def test_a_run_that_would_use_the_gpus_stops_before_it_starts_a_worker(install, monkeypatch, tmp_path):
    install(**OLD)
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
    result = run_command("train", "ppo-micro", "gpus=auto", "cluster.dashboard=false", cwd=tmp_path)
    assert result.returncode == 3 and TOO_OLD in result.stderr, result.stderr
    assert "Traceback" not in result.stderr and "Tasks:" not in result.stderr


def test_the_set_up_installs_pythons_headers_and_names_an_old_driver(install, tmp_path):
    install(**OLD)
    with (tmp_path / "sitecustomize.py").open("a") as file:
        file.write(f"import sysconfig\nsysconfig.get_path = lambda *_: '{tmp_path}'\n")
    (programs := tmp_path / "venv/bin").mkdir(parents=True)
    program(programs / "python", f'exec {sys.executable} "$@"')
    program(tmp_path / "id", "echo 0")
    for installer in (programs / "uv", tmp_path / "apt-get"):
        program(installer, f'echo "$@" >> {tmp_path}/installed')
    result = subprocess.run(
        [Path(__file__).parents[2] / "tools/setup", programs.parent], capture_output=True, text=True
    )
    assert result.returncode == 0 and TOO_OLD in result.stderr, result.stderr
    installed = (tmp_path / "installed").read_text().split()
    assert {f"python{sysconfig.get_python_version()}-dev", ".[dev,vllm]"} <= set(installed)
