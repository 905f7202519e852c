"""Writes the page: its markup, style, scripts and content in one file."""

import base64
import gzip
import hashlib
import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from jinja2 import Template

from repairgym.common import write_whole
from repairgym.jobs.report.content import RunReport

_SCRIPTS = ("dom.js", "charts.js", "overview.js", "curves.js", "samples.js", "main.js")


def write_page(runs: Mapping[str, RunReport], out: Path) -> None:
    """Writes the page. Its data is in base64, which no text can break out of, and only its own script may run."""
    assets = files(__package__) / "assets"
    markup, style, *scripts = ((assets / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS))
    script = "\n".join(scripts)
    content = json.dumps([{"name": name, **vars(run)} for name, run in runs.items()], default=_fields, allow_nan=False)
    page = Template(markup).render(
        style=style,
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
        content=_base64(gzip.compress(content.encode(), compresslevel=4, mtime=0)),
    )
    write_whole(out, [page])


def _fields(record: object) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if value is not None}


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
