"""The warm pytest: a process in the task's own Python that forks for each run. It suits Python 3.6.

It never imports the project, and never sees a run's files or secret, so every fork starts from the same state.
"""

import _socket
import gc
import json
import os
import signal
import struct
import sys
import warnings
from typing import TYPE_CHECKING, Any, Dict, List, Optional, Set, Tuple

from _pytest import assertion

if TYPE_CHECKING:
    from . import borrowed, confinement, evidence, guard, preloading, rehearsal
else:
    import repairgym_borrowed as borrowed
    import repairgym_confinement as confinement
    import repairgym_evidence as evidence
    import repairgym_guard as guard
    import repairgym_preloading as preloading
    import repairgym_rehearsal as rehearsal

_MAX_DESCRIPTORS = 8


def serve(
    job: Dict[str, Any], options: List[str], reporter: evidence.Reporter
) -> Tuple[guard.Untouched, rehearsal.Prologue]:
    """Preloads the job's modules and stays in the background. It returns only in a fork, with a run's descriptors."""
    confinement.set_dumpable(False)
    with preloading.Preloader() as preloader:
        rehearsal.rehearse()
        untouched = guard.Untouched(sys.modules["__main__"])
        unfit = _preload(job["preload"], preloader, untouched)
    if unfit is not None:
        reporter.send(unfit=unfit)
        os._exit(1)
    untouched.framework.remember(assertion)  # The preloader has wrapped one of its functions.
    untouched.libraries = borrowed.Libraries()
    prologue = rehearsal.Prologue(options)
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
    nowhere = os.open(os.devnull, os.O_RDWR)
    confinement.take_descriptors([nowhere] * evidence.EXTRA_FD + [evidence.EXTRA_FD])
    _fork_for_each_request()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    sys.path_importer_cache.clear()
    return untouched, prologue


def _preload(imports: List[str], preloader: preloading.Preloader, untouched: guard.Untouched) -> Optional[str]:
    """Stops at, and returns, a module whose import a run would notice to have been made before it began."""
    descriptors = set(os.listdir("/proc/self/fd"))
    if _holds_the_project():
        return ""
    for name in imports:
        if name not in sys.modules:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                preloader.load(name)
            if caught or _holds_the_project() or _is_shared(descriptors) or untouched.framework.findings(False):
                return name
    return None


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


def _fork_for_each_request() -> None:
    """Forks twice, so that the run's parent is the runner, as a fresh process's is."""
    control = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, evidence.EXTRA_FD)
    while True:
        message, rights, _, _ = control.recvmsg(4096, _socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS))
        if not message:
            os._exit(0)
        wait, *descriptors = struct.unpack(str(len(rights[0][2]) // 4) + "i", rights[0][2])
        reader, writer = os.pipe()
        between = os.fork()
        if not between:
            pid = os.fork()
            if not pid:
                break
            os.write(writer, str(pid).encode())
            os._exit(0)
        for descriptor in (wait, writer, *descriptors):
            os.close(descriptor)
        os.waitpid(between, 0)
        control.send(os.read(reader, 32) or b"none")
        os.close(reader)
    control.detach()
    if not os.read(wait, 1):  # Until the runner knows of this process, nothing may run that could stop the warm one.
        os._exit(1)
    confinement.take_descriptors(descriptors)
    os.setsid()
    confinement.set_dumpable(True)
    confinement.lower_limits(json.loads(message.decode()))
