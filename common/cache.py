"""Locates the cache of checkouts and prepared environments. Anything deleted from it is made again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "repairgym")
    return Path(os.environ.get("REPAIRGYM_CACHE") or default).expanduser().resolve()
