"""A folder's settings under the dotted keys that override them, so that runs can be compared."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from repairgym.jobs.report.stored import StoredSettings, read_document


def read_settings(path: Path) -> dict[str, str]:
    stored = read_document(path, StoredSettings).model_extra or {}
    return {key: value for key, value in _flattened(stored) if key != "run_dir"}


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {item.get("name") or item.get("kind"): item for item in value}
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, str) else json.dumps(value, default=str)
