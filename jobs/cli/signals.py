"""Ends a command soon after a signal, whatever its threads are waiting for."""

import os
import signal
import threading
from types import FrameType

_GRACE_SECONDS = 3.5
_INTERRUPTED = 130


def stop_promptly() -> None:
    """Gives the command a few seconds to clean up after a signal. It must store its work as it goes.

    A thread cannot be interrupted, and may be waiting for a registry, an endpoint or another process's lock.
    """

    def interrupt(number: int, frame: FrameType | None) -> None:
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [_INTERRUPTED])
        timer.daemon = True
        timer.start()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, interrupt)
