"""Checks that NVIDIA's driver can run the installed torch, and that Triton can compile. It does not import torch."""

import os
import re
import runpy
import shutil
import socket
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from repairgym.common import InfrastructureError

_FIRST_DRIVERS = {12: 525, 13: 580}
"""The first driver for each major version of CUDA. It also runs that version's later releases."""


def torch_cuda_version() -> str | None:
    """The version of CUDA that the installed torch was built for, if any."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version: str | None = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return version


def driver_problem() -> str | None:
    """What is wrong with this machine's driver, if it has one."""
    if shutil.which("nvidia-smi") is None:
        return None
    try:
        result = subprocess.run(["nvidia-smi"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"`nvidia-smi` failed: {error}"
    if result.returncode:
        return f"`nvidia-smi` failed: {' '.join((result.stdout + result.stderr).split())[:200]}"
    # The version of CUDA decides, because NVIDIA's compatibility package raises it for an older driver.
    found = re.search(r"Driver Version: *(\S+)\s+CUDA Version: *((\d+)\.\d+)", result.stdout)
    needed = torch_cuda_version()
    if found is None or needed is None:
        return None
    driver, supported, major = found[1], found[2], int(needed.partition(".")[0])
    if int(found[3]) >= major:
        return None
    wanted = f"driver {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else "a later driver"
    return (
        f"NVIDIA driver {driver} supports CUDA up to {supported}, but the installed torch is built for CUDA {needed}, "
        f"which needs {wanted}. Upgrade the host's driver, or choose a machine that has it"
    )


def triton_problem() -> str | None:
    """Triton builds a C extension before its first kernel. This looks where it does for the compiler and headers."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler: run `sudo apt-get install gcc libc6-dev`, or set CC to one"
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        return f"Triton needs {header}: run `sudo apt-get install python{sysconfig.get_python_version()}-dev`"
    return None


def check_cluster_drivers() -> None:
    """Raises if a node of the cluster has GPUs that its torch cannot use."""
    from repairgym.cluster.pools.calls import ask_gpu_nodes

    answers = ask_gpu_nodes(lambda: (socket.gethostname(), driver_problem()), "the nodes to describe their drivers")
    for host, problem in answers:
        if problem is not None:
            raise InfrastructureError(f"the GPUs of {host} cannot be used: {problem}")
