"""Installs what a JavaScript or Java project declares, once for all the commits that declare the same."""

import json
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress

from repairgym.jobs.store import digest
from repairgym.sandbox.environments.preparation import ENV

_NPM = f"""cp package.json $(ls package-lock.json 2>/dev/null) {ENV}
cd {ENV}
npm install --ignore-scripts --no-audit --no-fund --legacy-peer-deps --loglevel=error
mkdir -p node_modules/.bin
ln -s node_modules/.bin bin"""
_MAVEN = f"""real=$(command -v mvn)
mkdir {ENV}/bin
wrap() {{ printf '#!/bin/sh\\nexec %s -B %s -Dmaven.repo.local={ENV}/m2 "$@"\\n' "$real" "$1" >{ENV}/bin/mvn; }}
wrap "$(test ! -f /tmp/.m2/settings.xml || echo -s /tmp/.m2/settings.xml)"
chmod +x {ENV}/bin/mvn
hash -r
mvn -q test-compile
TEST_FILES= TEST_NAMES={{name}} sh -c {{command}} || true
find {ENV}/m2 -name _remote.repositories -delete
wrap --offline"""
"""Maven fetches a plugin only when it first needs it, so the set-up runs one test. Later, `mvn` stays offline."""
_NPM_TABLES = ("dependencies", "devDependencies", "peerDependencies", "overrides")
_BUILD_PARTS = re.compile(r"(?s)<(parent|properties|dependencies|dependencyManagement|build)>.*?</\1>")


def shared_setup(files: Mapping[str, str], command: str) -> dict[str, str]:
    """The `setup` and `shared_as` of a repository with these files, if npm or Maven has packages to install for it."""
    if "pom.xml" in files and re.search(r"\bmvn\b", command):
        poms = (files[path] for path in sorted(files) if path.endswith("pom.xml"))
        parts = ["".join(found[0].split()) for text in poms for found in _BUILD_PARTS.finditer(text)]
        name = min((p.rpartition("/")[2].removesuffix(".java") for p in files if p.endswith("Test.java")), default="*")
        script = _MAVEN.replace("{name}", shlex.quote(name)).replace("{command}", shlex.quote(command))
        return {"setup": script, "shared_as": f"maven-{digest(parts)[:12]}"}
    with suppress(KeyError, ValueError, AttributeError, RecursionError):
        declared = json.loads(files["package.json"].removeprefix("\ufeff"))
        if any(tables := [declared.get(name) for name in _NPM_TABLES]):
            # A lock file also holds the project's own version, which does not change what is installed.
            locked = re.findall(r'"resolved": "(.*?)"', files.get("package-lock.json", ""))
            return {"setup": _NPM, "shared_as": f"npm-{digest(tables, locked)[:12]}"}
    return {}
