"""Imports large libraries quickly."""

import contextlib
import gc
from collections.abc import Iterable, Iterator
from importlib import import_module


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Pauses the garbage collector, which finds nothing in an import of torch, and takes a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def import_quickly(modules: Iterable[str], *, freeze: bool = True) -> None:
    """With `freeze`, later collections skip all that exists by now, which saves a second or two after torch.

    That is only for a process of our own, since a cycle among those objects is never freed.
    """
    with quick_imports():
        for module in modules:
            import_module(module)
        if freeze:
            gc.freeze()
