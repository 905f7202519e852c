"""The warm pytest of a container that grades. The runner asks it for each fork. It suits Python 3.6."""

import _socket
import json
import os
import struct
import sys
from contextlib import suppress
from typing import Any, List

from _pytest import assertion

from .. import confinement, evidence
from ..plugins import borrowed, guard
from . import preloading, rehearsal, warm_pytest

_MAX_DESCRIPTORS = 8


def serve(imports: List[str], options: List[str], reporter: evidence.Reporter) -> guard.Untouched:
    """Returns only in a fork, which has a run's descriptors and limits."""
    with preloading.Preloader() as preloader:
        rehearsal.rehearse()
        untouched = guard.Untouched(sys.modules["__main__"])
        warm_pytest.preload(imports, preloader, reporter, lambda: untouched.framework.findings(False))
    untouched.framework.remember(assertion)  # The preloader has wrapped one of its functions.
    untouched.libraries = borrowed.Libraries()
    prologue = rehearsal.Prologue([options])
    with warm_pytest.in_the_background(reporter, evidence.EXTRA_FD):
        _fork_for_each_request()
    prologue.install()
    return untouched


class NoProgress:
    """The pytest plugin that stops the terminal's reporter from following each test, since nobody reads it."""

    def pytest_collection_finish(self, session: Any) -> None:
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        for event in ("logstart", "logreport", "logfinish"):
            with suppress(AttributeError, ValueError):
                getattr(session.config.hook, "pytest_runtest_" + event)._remove_plugin(terminal)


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
    confinement.lower_limits(json.loads(message.decode()))
