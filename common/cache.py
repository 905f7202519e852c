"""Where checkouts and prepared environments are kept. All of it can be deleted, and is made again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "repairgym")
    return Path(os.environ.get("REPAIRGYM_CACHE") or default).expanduser().resolve()
