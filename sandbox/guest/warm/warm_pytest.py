"""The warm pytest: a process in the task's own Python that forks for each run. It suits Python 3.6.

It never imports the project, and never reads a run's request, so every fork starts from the same state.
"""

import gc
import os
import signal
import sys
import warnings
from contextlib import contextmanager
from typing import Callable, Iterator, List, Set

from .. import confinement, evidence
from . import preloading


def preload(
    imports: List[str], preloader: preloading.Preloader, reporter: evidence.Reporter, has_patched: Callable[[], object]
) -> None:
    """Exits at, and reports, a module whose import a run would notice to have been made before it began."""
    descriptors = set(os.listdir("/proc/self/fd"))
    unfit = "" if _holds_the_project() else None
    for name in imports:
        if unfit is None and name not in sys.modules:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                preloader.load(name)
            if caught or _holds_the_project() or _is_shared(descriptors) or has_patched():
                unfit = name
    if unfit is not None:
        reporter.send(unfit=unfit)
        os._exit(1)


@contextmanager
def in_the_background(reporter: evidence.Reporter, requests: int) -> Iterator[None]:
    """Ends the run that started this process, and keeps only the descriptor of `requests`, as the extra one.

    The block waits for requests, and only a fork that is to run pytest leaves it.
    """
    confinement.set_dumpable(False)
    sys.stdout.flush()
    sys.stderr.flush()
    gc.collect()
    if hasattr(gc, "freeze"):  # A collection would otherwise touch, and so copy, every page.
        gc.freeze()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.Signals)  # No run may make a library's handler run here.
    pid = os.fork()
    if pid:
        reporter.send(warm=pid)
        os._exit(0)
    confinement.take_descriptors([os.open(os.devnull, os.O_RDWR)] * evidence.EXTRA_FD + [requests])
    yield
    os.setsid()
    confinement.set_dumpable(True)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    sys.path_importer_cache.clear()


def _holds_the_project() -> bool:
    return any(preloading.file_of(module).startswith(evidence.ROOT) for module in list(sys.modules.values()))


def _is_shared(descriptors: Set[str]) -> bool:
    """Whether it has what a fork does not copy: another thread or process, an open file, or shared memory."""
    if len(os.listdir("/proc/self/task")) > 1 or set(os.listdir("/proc/self/fd")) != descriptors:
        return True
    if {name for name in os.listdir("/proc") if name.isdigit()} != {"1", str(os.getpid())}:
        return True
    with open("/proc/self/maps", "rb") as file:
        maps = file.read()
    return b" rw-s " in maps or b" rwxs " in maps
