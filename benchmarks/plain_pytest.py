"""Times pytest by hand, and as a bare fork, inside a task's container.

It reads a list of runs from standard input, and prints the processor time and exit status of each, both ways.
Bytecode and rewritten assertions are kept, those of the libraries too.
"""

import contextlib
import gc
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

KEPT = "/tmp/bytecode"
LIBRARIES = Path("/tmp/libraries.json")


def change(run: dict) -> None:
    """Lengthens the file, as a repair changes one. Python would not notice a change of the same size in a second."""
    if run["path"] is not None:
        with open(run["path"], "a") as file:
            file.write("\n")


def wait_for(pid: int) -> list:
    _, status, usage = os.wait4(pid, 0)
    return [usage.ru_utime + usage.ru_stime, status]


def by_hand(run: dict) -> list:
    change(run)
    command = [sys.executable, "-m", "pytest", *run["arguments"]]
    return wait_for(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).pid)


def forked(run: dict, *, lists_libraries: bool = False) -> list:
    import pytest

    change(run)
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            status = int(pytest.main(run["arguments"]))
            if lists_libraries:
                LIBRARIES.write_text(json.dumps([name for name, each in list(sys.modules.items()) if is_library(each)]))
        finally:
            os._exit(status)
    return wait_for(pid)


def is_library(module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(file, str) and not file.startswith((os.getcwd(), "/tmp")) and not file.endswith("__main__.py")


def warm_up(runs: list) -> None:
    """Imports every library that the runs load, unless it brings in the project."""
    for run in runs:
        forked(run, lists_libraries=True)
        for name in json.loads(LIBRARIES.read_text()):
            before = set(sys.modules)
            with contextlib.suppress(Exception):
                importlib.import_module(name)
            new = {each: sys.modules[each] for each in set(sys.modules) - before}
            holds_project = any(str(vars(each).get("__file__")).startswith(os.getcwd()) for each in new.values())
            for each, module in new.items():
                if holds_project:
                    del sys.modules[each]
                else:  # pytest would warn of a plugin that it cannot rewrite.
                    module.__doc__ = f"{module.__doc__} PYTEST_DONT_REWRITE"
    gc.collect()
    gc.freeze()


def main() -> None:
    if sys.dont_write_bytecode:
        del os.environ["PYTHONDONTWRITEBYTECODE"]
        os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].partition(":")[2]  # The first folder makes it ours.
        os.execve(sys.executable, [sys.executable, *sys.argv], {**os.environ, "PYTHONPYCACHEPREFIX": KEPT})
    sys.path[0] = os.getcwd()
    job = json.load(sys.stdin)
    warm_up(job["runs"])
    if job["is_first"]:
        for run in job["runs"]:
            by_hand(run)
    print(json.dumps([{"plain": by_hand(run), "fork": forked(run)} for run in job["runs"]]))


if __name__ == "__main__":
    main()
