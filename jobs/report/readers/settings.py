"""Reads the settings of a run or an evaluation under dotted keys, so that runs can be compared."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from repairgym.jobs.report.stored import StoredSettings, read_document


def read_settings(path: Path) -> dict[str, str]:
    stored = read_document(path, StoredSettings).model_extra or {}
    return {key: value for key, value in _flattened(stored) if key != "run_dir"}


def short_name(source: str) -> str:
    """The end of a model's or a task file's path, for a title."""
    return "/".join(PurePosixPath(source).parts[-2:]).lstrip("/")


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yields each setting. A list of sections, such as the stages, also yields its names in their order."""
    for key, value in section.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = _by_name(value)
            yield f"{prefix}{key}", ", ".join(value)
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) and value else json.dumps(value, default=str)


def _by_name(sections: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    named: dict[str, dict[str, Any]] = {}
    for number, section in enumerate(sections):
        name = str(section.get("name") or section.get("kind") or section.get("source") or number)
        named[f"{name}.{number}" if name in named else name] = section
    return named
