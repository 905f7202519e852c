"""Regenerates docs/recipes.md and the lists of the public surface: `python -m tools.reference`."""

import argparse
import sys

from tools.reference.files import broken_promises, generated

parser = argparse.ArgumentParser(prog="python -m tools.reference", description=__doc__)
parser.add_argument("--allow-breaking", action="store_true", help="accept changes that break users' code")
broken = [] if parser.parse_args().allow_breaking else broken_promises()
if broken:
    remedy = "Undo them, or add --allow-breaking. For a better default, write in CHANGELOG.md that `NAME` is `VALUE`."
    sys.exit("\n".join([f"These changes would break users' code. {remedy}", *broken]))
for path, text in generated().items():
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
        print(f"Wrote {path}", file=sys.stderr)
