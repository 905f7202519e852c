"""Compiles the project's modules for a guarded pytest, or takes the code that was made ahead. It suits Python 3.6.

Code that was made ahead is used only for the very bytes that it was made from, so a file's size and time play no part.
"""

import ast
import fcntl
import hashlib
import json
import marshal
import os
import sys
import warnings
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from os import fstat, pread  # Tests may put mocks in `os`.
from typing import Any, Callable, Dict, List, Optional, Tuple

import pytest
from _pytest.assertion import rewrite

from .. import evidence
from . import borrowed, comparisons, ownership

_VERSION = " ".join([sys.version, str(sys.flags.optimize), pytest.__version__]).encode()
_HIGH_FD = 200
_Source = Tuple[str, bool, bool]
"""A file's path in the project, whether pytest rewrites its assertions, and whether it belongs to the tests."""


class Loader:
    """Takes over compiling, from Python and from pytest. `on_module` is told what each module of the tests uses."""

    def __init__(
        self,
        owners: ownership.Owners,
        withheld: Dict[str, str],
        has_attachment: bool,
        on_module: Callable[[str, borrowed.Uses], None],
    ) -> None:
        self._owners, self._withheld, self._on_module = owners, withheld, on_module
        self._attachment = _Attachment() if has_attachment else None
        self._is_rewriting_usual = False
        self.sources: List[_Source] = []
        """What has been loaded, and could have been compiled ahead."""
        sys.dont_write_bytecode = True  # Another process could not run what is compiled here.
        self._take_over_from_pytest()
        self._take_over_from_python()

    def configure(self, config: Any) -> None:
        try:
            self._is_rewriting_usual = not config.getini("enable_assertion_pass_hook")
        except ValueError:  # This pytest is older than the setting.
            self._is_rewriting_usual = True

    def _take_over_from_pytest(self) -> None:
        rewrite_asserts, read_pyc = rewrite.rewrite_asserts, rewrite._read_pyc

        def rewrite_and_watch(tree: Any, *given: Any, **named: Any) -> None:
            path = next((str(each) for each in given[:2] if not isinstance(each, bytes)), "")
            if self._owners.is_test(path):
                self._watch(tree, path, lambda: rewrite_asserts(tree, *given, **named))
            else:
                rewrite_asserts(tree, *given, **named)

        def read_compiled(source: Any, *given: Any, **named: Any) -> Any:
            code, path = None, str(source)
            is_usual = self._is_rewriting_usual and rewrite.rewrite_asserts is rewrite_and_watch
            if is_usual and self._owners.is_project(path):
                with suppress(OSError), open(path, "rb") as file:
                    code = self._made_ahead(file.read(), path, True)
            return code or read_pyc(source, *given, **named)

        rewrite.rewrite_asserts, rewrite._read_pyc = rewrite_and_watch, read_compiled  # type: ignore[assignment]

    def _take_over_from_python(self) -> None:
        source_to_code = SourceFileLoader.source_to_code

        def compile_and_watch(loader: Any, data: Any, path: Any, *given: Any, **named: Any) -> Any:
            if type(data) is bytes and type(path) is str and self._owners.is_project(path):
                is_usual = type(loader) is SourceFileLoader and not named
                code = self._made_ahead(data, path, False) if is_usual else None
                if code is not None:
                    return code
                if self._owners.is_test(path):
                    data = _parse(data, path)
                    self._watch(data, path, lambda: None)
            return source_to_code(loader, data, path, *given, **named)

        SourceFileLoader.source_to_code = compile_and_watch  # type: ignore[method-assign,assignment]

    def _watch(self, tree: Any, path: str, rewrite_asserts: Callable[[], None]) -> None:
        relative = self._owners.relative(path)
        if relative in self._withheld:
            tree.body = ast.parse(self._withheld[relative].encode("utf-8", "surrogateescape"), path).body
        self._on_module(path, _instrument(tree, relative, rewrite_asserts))

    def _made_ahead(self, data: bytes, path: str, is_rewritten: bool) -> Any:
        source = (self._owners.relative(path), is_rewritten, self._owners.is_test(path))
        self.sources.append(source)
        piece = self._attachment and self._attachment.read(_name_of(source, data))
        if not piece or source[0] in self._withheld:
            return None
        code, used = marshal.loads(piece)
        if used is not None:
            uses = borrowed.Uses()
            vars(uses).update(used)
            self._on_module(path, uses)
        return code


def compile_files(sources: List[_Source], output: str) -> None:
    """Writes each one's code to a file in the folder `output`, under its number and name. None of that code runs.

    A file that makes the compiler warn is left out, because a project may turn warnings into errors.
    """
    os.makedirs(output)
    for number, source in enumerate(sources):
        path = evidence.ROOT + source[0]
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("error")
            if os.path.realpath(path) == path:
                with open(path, "rb") as file:
                    data = file.read()
                piece = marshal.dumps(_compile(source, data))
                with open(os.path.join(output, str(number) + "." + _name_of(source, data)), "wb") as file:
                    file.write(piece)


def _compile(source: _Source, data: bytes) -> Tuple[Any, Optional[Dict[str, Any]]]:
    """The module's code and, for one of the tests, what it uses."""
    relative, is_rewritten, is_test = source
    path = evidence.ROOT + relative
    if not (is_rewritten or is_test):
        return compile(data, path, "exec", dont_inherit=True), None
    tree = _parse(data, path)

    def rewrite_asserts() -> None:
        if is_rewritten:
            takes_source = "source" in rewrite.rewrite_asserts.__code__.co_varnames  # Since pytest 5.
            arguments: Any = [data, path] if takes_source else [path]
            rewrite.rewrite_asserts(tree, *arguments)

    used = None
    if is_test:
        used = vars(_instrument(tree, relative, rewrite_asserts))
    else:
        rewrite_asserts()
    return compile(tree, path, "exec", dont_inherit=True), used


def _parse(data: bytes, path: str) -> Any:
    return compile(data, path, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)


def _instrument(tree: Any, relative: str, rewrite_asserts: Callable[[], None]) -> borrowed.Uses:
    """Makes the assertions of a module of the tests report their comparisons. Returns what its source uses."""
    uses = borrowed.Uses()
    uses.read(tree)
    rewrite_asserts()
    with suppress(RecursionError):
        comparisons.instrument(tree, relative)
    return uses


def _name_of(source: _Source, data: bytes) -> str:
    return hashlib.sha256(b"\0".join([_VERSION, ascii(list(source)).encode(), data])).hexdigest()


class _Attachment:
    """The run's pieces from `compile_files`, in a sealed file that begins with the place of each by its name."""

    def __init__(self) -> None:
        self._descriptor = fcntl.fcntl(evidence.EXTRA_FD, fcntl.F_DUPFD_CLOEXEC, _HIGH_FD)
        os.close(evidence.EXTRA_FD)
        self._inode = fstat(self._descriptor).st_ino
        size = int.from_bytes(pread(self._descriptor, 8, 0), "big")
        self._places, self._start = json.loads(pread(self._descriptor, size, 8).decode()), 8 + size

    def read(self, name: str) -> bytes:
        """Empty if there is no such piece, or if the project has closed the file."""
        with suppress(OSError):
            if name in self._places and fstat(self._descriptor).st_ino == self._inode:
                offset, size = self._places[name]
                return pread(self._descriptor, size, self._start + offset)
        return b""
