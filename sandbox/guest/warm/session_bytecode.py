"""Keeps what an agent's pytest compiles, for its next run in the same session. It suits Python 3.6.

Code is kept under the hash of its source, so a change is seen whatever the file's size and time.
"""

import hashlib
import marshal
import os
import sys
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any, Callable

_FOLDER = os.path.join(os.path.dirname(__file__), "bytecode")


def keep() -> None:
    """Takes over compiling from Python and from pytest, unless they have been told to keep bytecode themselves."""
    if sys.dont_write_bytecode:
        _keep_pythons()
        sys.meta_path.insert(0, _AwaitsPytest())


class _AwaitsPytest:
    """A finder that finds nothing. It takes over from pytest at the first import after pytest's own."""

    def __init__(self) -> None:
        self._is_waiting = True
        self.find_spec()

    def find_spec(self, *given: object) -> None:
        if self._is_waiting and hasattr(sys.modules.get("pytest"), "main"):
            self._is_waiting = False
            _keep_pytests()


def _keep_pythons() -> None:
    source_to_code = SourceFileLoader.source_to_code

    def compile_once(loader: Any, data: Any, path: Any, *given: Any, **named: Any) -> Any:
        if type(loader) is not SourceFileLoader or type(data) is not bytes or named:
            return source_to_code(loader, data, path, *given, **named)
        return _kept(str(path), data, lambda: source_to_code(loader, data, path, *given))

    SourceFileLoader.source_to_code = compile_once  # type: ignore[method-assign,assignment]


def _keep_pytests() -> None:
    from _pytest import __version__
    from _pytest.assertion import rewrite

    rewrite_test, rewrite_asserts = rewrite._rewrite_test, rewrite.rewrite_asserts

    def rewrite_once(file: Any, config: Any) -> Any:
        is_usual = rewrite.rewrite_asserts is rewrite_asserts and not config.getini("enable_assertion_pass_hook")
        if not (is_usual and sys.dont_write_bytecode):
            return rewrite_test(file, config)
        with open(str(file), "rb") as source:
            return None, _kept(f"{file} {__version__}", source.read(), lambda: rewrite_test(file, config)[1])

    if rewrite_test.__code__.co_varnames[:2] == ("fn", "config"):  # Since pytest 5.
        rewrite._rewrite_test = rewrite_once  # type: ignore[assignment]


def _kept(name: str, source: bytes, make: Callable[[], Any]) -> Any:
    identity = ascii([sys.version, sys.flags.optimize, name]).encode()
    path = os.path.join(_FOLDER, hashlib.sha256(identity + source).hexdigest())
    with suppress(OSError, EOFError, ValueError), open(path, "rb") as kept:
        return marshal.loads(kept.read())
    code = make()
    with suppress(OSError):
        os.makedirs(_FOLDER, exist_ok=True)
        with open(path, "wb") as file:  # Another process takes one that is cut short for none.
            file.write(marshal.dumps(code))
    return code
