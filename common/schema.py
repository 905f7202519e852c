"""The base of every validated record, and readable messages for records that are invalid."""

import difflib
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from repairgym.common.errors import InputError


class Record(BaseModel):
    """A frozen Pydantic model that rejects unknown fields, and suggests the nearest known one."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _reject_typos(cls, data: Any) -> Any:
        if isinstance(data, Mapping):
            for key, value in data.items():
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}; {suggest(str(key), list(cls.model_fields))}")
                # YAML reads `yes` as true, and pydantic would take that for 1.
                if isinstance(value, bool) and not re.search("bool|Any|Json", str(cls.model_fields[key].annotation)):
                    raise ValueError(f"{key}: it cannot be true or false, which is how YAML reads yes, no, on and off")
        return data


def suggest(word: str, known: list[str]) -> str:
    if close := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {close[0]!r}?"
    shown = known if len(known) <= 24 else [*known[:24], "..."]
    return f"choose from {', '.join(shown)}"


@contextmanager
def validating(place: str | Path) -> Iterator[None]:
    """Turns a ValidationError in the block, or data that is too deep, into an InputError that names `place`."""
    try:
        yield
    except ValidationError as error:
        raise InputError(f"{place}: {explain(error)}") from None
    except RecursionError:
        raise InputError(f"{place}: it is nested too deeply") from None


def explain(error: ValidationError) -> str:
    """Describes the first few problems, each after the path of its field."""
    problems = []
    found = error.errors()
    # A list whose items are all invalid is also reported as too short, which is no further mistake.
    parents = {problem["loc"][:length] for problem in found for length in range(len(problem["loc"]))}
    for problem in [each for each in found if each["type"] != "too_short" or each["loc"] not in parents][:3]:
        field = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{field}: {message}" if field else message)
    return "; ".join(problems)
