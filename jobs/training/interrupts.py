"""Lets a step finish when the user asks to stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

from repairgym.common import InfrastructureError


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Yields a test of whether Ctrl-C or SIGTERM has come. Ctrl-C after that interrupts at once.

    A second SIGTERM does not, because `timeout` sends one to the process and one to its group.
    """
    asked = threading.Event()

    def handle(number: int, _: object) -> None:
        if not asked.is_set():
            asked.set()
            os.write(2, b"\nStopping after this step, with a checkpoint. Press Ctrl-C to stop now.\n")
        elif number == signal.SIGINT:
            raise KeyboardInterrupt

    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in signals}
    try:
        yield asked.is_set
    except Exception as error:
        if not asked.is_set():
            raise
        # The signal may have ended Ray's processes too. The run is to stop, so it must not take that for a lost actor.
        raise InfrastructureError(
            f"the run stopped before its checkpoint was saved: {str(error) or repr(error)}\n"
            "The steps since the previous checkpoint are lost, and the same command takes them again"
        ) from error
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if asked.is_set():
        raise KeyboardInterrupt
