"""Imports the rewards, environments and methods that users write, and reports their errors as the user's to correct."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

from repairgym.common.errors import InfrastructureError, InputError


def import_object(reference: str, kind: str) -> Any:
    """Imports `module:name`, looking in the working directory too. `kind` names the object in an error."""
    module, name = reference.split(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(_import_module(module), name)
    except Exception as error:
        raise InputError(f"cannot import the {kind} {reference}: {type(error).__name__}: {error}") from None


@contextlib.contextmanager
def running_user_code(name: str, task_id: str | None = None) -> Iterator[None]:
    """Turns an exception into an InputError that gives its file and line. Our own failures pass unchanged.

    So does torch's running out of memory, from which a run recovers with smaller batches.
    """
    try:
        yield
    except InfrastructureError:
        raise
    except Exception as error:
        if type(error).__name__ == "OutOfMemoryError":
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if task_id is None else f" on task {task_id},"
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{name} failed{where} at {place.filename}:{place.lineno}: {cause}") from None


def _import_module(name: str) -> ModuleType:
    """Imports a module. A file in the working directory wins over a folder of that name, such as `rewards/`."""
    if not (os.path.isdir(name) and os.path.isfile(f"{name}.py")):
        return import_module(name)
    spec = spec_from_file_location(name, os.path.abspath(f"{name}.py"))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
