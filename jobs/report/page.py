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

_SCRIPTS = (
    *("dom.js", "runs.js", "address.js", "charts.js", "overview.js", "curves.js", "audit.js", "diffs.js", "cards.js"),
    *("search.js", "pages.js", "changes.js", "samples.js", "live.js", "main.js"),
)


def write_page(runs: Mapping[str, RunReport], out: Path) -> None:
    write_whole(out, [render_page(encode_content(runs))])


def encode_content(runs: Mapping[str, RunReport]) -> str:
    """The page's data, in base64, which no text can break out of."""
    content = json.dumps([{"name": name, **vars(run)} for name, run in runs.items()], default=_fields, allow_nan=False)
    return _base64(gzip.compress(content.encode(), compresslevel=4, mtime=0))


def render_page(content: str, version: str | None = None) -> str:
    """The page, in which only its own script may run. Given a `version`, it asks its server for later ones."""
    assets = files(__package__) / "assets"
    markup, style, *scripts = ((assets / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS))
    script = "\n".join(scripts)
    script_hash = _base64(hashlib.sha256(script.encode()).digest())
    template: Template = Template(markup)
    return template.render(style=style, script=script, script_hash=script_hash, content=content, version=version)


def _fields(record: object) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if value is not None}


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
