"""The generated files, and what each should hold."""

import json
from dataclasses import asdict
from pathlib import Path

from tools.reference.listing import listing
from tools.reference.recipes import recipe_reference
from tools.reference.surface import Promise, Surface, incompatibilities, public_surface

ROOT = Path(__file__).resolve().parents[2]
SURFACE = ROOT / "tests" / "surface.json"
_MARK = "<!-- From here on, `python -m tools.reference` writes this page. -->\n"


def generated() -> dict[Path, str]:
    parts = {ROOT / "docs" / "recipes.md": recipe_reference(), ROOT / "docs" / "python.md": listing(public_surface())}
    pages = {path: f"{path.read_text().partition(_MARK)[0]}{_MARK}\n{part}" for path, part in parts.items()}
    return {**pages, SURFACE: _as_text(public_surface())}


def broken_promises() -> list[str]:
    stored = {name: Promise(**fields) for name, fields in json.loads(SURFACE.read_text()).items()}
    return incompatibilities(stored, public_surface(), (ROOT / "CHANGELOG.md").read_text())


def _as_text(surface: Surface) -> str:
    """One line each, so that a diff shows what has changed."""
    usual, lines = asdict(Promise()), []
    for name, promise in sorted(surface.items()):
        fields = {field: value for field, value in asdict(promise).items() if value != usual[field]}
        lines.append(f"{json.dumps(name)}: {json.dumps(fields)}")
    return "{\n" + ",\n".join(lines) + "\n}\n"
