"""Does once, in the warm pytest, the work that pytest would repeat at the start of each run. It suits Python 3.6.

This reaches into pytest. Only forks get it, so a trial shows where it changes a result.
"""

import copy
import gc
import os
import shutil
import sys
import tempfile
from typing import Any, Dict, List, Tuple

import pluggy
import pytest
from _pytest import config as configuration
from _pytest import fixtures
from _pytest.config import argparsing

_TESTS = """
import unittest
import pytest

@pytest.fixture
def number():
    yield 1

@pytest.mark.parametrize("text", list("abcdefghijkl"))
def test_function(number, text):
    assert len(text) == number

def test_failure():
    assert [1, "a"] == [1, "b"]

class TestCase(unittest.TestCase):
    def test_method(self):
        self.assertEqual(1, 1)
"""
_KNOWN_MODULES = ("_pytest.", "repairgym_", "__main__")
_GARBAGE_BEFORE_TESTS = 200000
"""How many objects a fork may make before it looks for garbage. Few of those that imports make become any."""


def rehearse() -> None:
    """Runs a few tests with no settings or plugins, so that no fork compiles patterns or specializes bytecode."""
    _list_plugins_briefly()
    _reuse_parsers()
    variables, path, folder = dict(os.environ), list(sys.path), tempfile.mkdtemp()
    for name, text in (("test_rehearsal.py", _TESTS), ("pytest.ini", "[pytest]\n")):
        with open(os.path.join(folder, name), "w") as file:
            file.write(text)
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="")
    os.environ.pop("PYTEST_PLUGINS", None)
    pytest.main(["-q", "--tb=no", "-p", "no:cacheprovider", "--confcutdir", folder, folder])
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:] = path
    sys.modules.pop("test_rehearsal", None)
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    shutil.rmtree(folder)


class Prologue:
    """pytest's own plugins, registered ahead for each of these lists of options, of which only `-p no:` counts."""

    def __init__(self, option_lists: List[List[str]]) -> None:
        self._get_config, self._folder = configuration.get_config, os.getcwd()
        self._configs: Dict[Tuple[str, ...], Any] = {}
        if "args" in self._get_config.__code__.co_varnames:  # Since pytest 4.4.
            for options in option_lists:
                config = self._configs[_disabled(options)] = self._get_config(options)
                config._parser.parse_known_args([])

    def install(self) -> None:
        """Lets the pytest that starts next use them."""
        if self._configs:
            configuration.get_config = self._get_config_once

    def _get_config_once(self, args: Any = None, *given: Any, **named: Any) -> Any:
        configuration.get_config = self._get_config
        config = self._configs.get(_disabled(args or []))
        if config is None or os.getcwd() != self._folder:
            config = self._get_config(args, *given, **named)
        elif hasattr(config, "invocation_params"):
            config.invocation_params = copy.copy(config.invocation_params)
            vars(config.invocation_params).update(args=tuple(args), plugins=given[0] if given else None)
        config.pluginmanager.register(_LateCollector())
        return config


class _LateCollector:
    """The pytest plugin that holds back the garbage collector until the tests begin."""

    def __init__(self) -> None:
        self._usual = gc.get_threshold()
        gc.set_threshold(_GARBAGE_BEFORE_TESTS)

    def pytest_collection_finish(self) -> None:
        if gc.get_threshold()[0] == _GARBAGE_BEFORE_TESTS:
            if hasattr(gc, "freeze"):
                gc.freeze()
            gc.set_threshold(*self._usual)


def _disabled(arguments: List[str]) -> Tuple[str, ...]:
    return tuple(each for each in arguments if each.startswith(("no:", "-pno:")))


def _list_plugins_briefly() -> None:
    """pytest looks for hooks and fixtures among all the names of each plugin. Those of its own plugins are known."""
    known: Dict[Any, List[str]] = {}

    def names_of(holder: Any) -> List[str]:
        is_module = type(holder) is type(sys)
        owner: Any = holder if is_module else type(holder)
        if not str(owner.__name__ if is_module else owner.__module__).startswith(_KNOWN_MODULES):
            return dir(holder)
        if owner not in known:
            known[owner] = [name for name in dir(owner) if name.startswith("pytest_") or _is_fixture(owner, name)]
        return known[owner]

    for searcher in (fixtures, sys.modules[pluggy.PluginManager.register.__module__]):
        vars(searcher)["dir"] = names_of


def _reuse_parsers() -> None:
    """Before version 9, pytest builds its parser of options anew for each of the six times that it reads them."""
    kind: Any = argparsing.Parser
    build = vars(kind).get("_getparser")
    if build is None:
        return

    def parser_of(self: Any) -> Any:
        options = [option for group in [*self._groups, self._anonymous] for option in group.options]
        if vars(self).get("_built_from") != options:
            self._built_from, self._built = options, build(self)
        return self._built

    kind._getparser = parser_of


def _is_fixture(owner: object, name: str) -> bool:
    return not name.startswith("__") and fixtures.getfixturemarker(getattr(owner, name, None)) is not None
