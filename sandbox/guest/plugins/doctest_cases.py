"""A test module that runs a project's doctests as they were before the repair. It suits Python 3.6 and pytest 3."""

import doctest
import importlib
from typing import Any, Dict, Tuple

DOCTESTS: Dict[str, Tuple[str, str, str]] = {}
"""The module, the object and the text of each, by name. A line that fills it in is added to this file."""
_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE | doctest.IGNORE_EXCEPTION_DETAIL


def pytest_generate_tests(metafunc: Any) -> None:
    metafunc.parametrize("name", sorted(DOCTESTS))


def test_doctest(name: str) -> None:
    module, owner, text = DOCTESTS[name]
    names = dict(vars(importlib.import_module(module))) if module else {"__name__": "__main__"}
    if owner.startswith("_") and owner not in names:  # A repair may remove a private helper, with its examples.
        return
    report: Any = []
    examples = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    if doctest.DocTestRunner(verbose=False, optionflags=_FLAGS).run(examples, out=report.append).failed:
        raise AssertionError("".join(report))
