"""Regenerates docs/recipes.md and the lists of the public surface: `python -m tools.reference`."""

import argparse
import sys

from tools.reference.files import broken_promises, generated

parser = argparse.ArgumentParser(prog="python -m tools.reference", description=__doc__)
parser.add_argument("--allow-breaking", action="store_true", help="accept changes that break users' code")
if not parser.parse_args().allow_breaking and (broken := broken_promises()):
    sys.exit("\n".join(["These changes would break users' code. Undo them, or add --allow-breaking.", *broken]))
for path, text in generated().items():
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
        print(f"Wrote {path}", file=sys.stderr)
