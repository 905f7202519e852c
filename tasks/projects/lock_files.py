"""Reads Poetry's tables of dependencies, and the versions that lock files pin."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from packaging.utils import canonicalize_name

LOCK_FILES = ("poetry.lock", "uv.lock", "pdm.lock")


def poetry_groups(poetry: Mapping[str, Any]) -> dict[str, list[str]]:
    """The requirements of each group, in pip's form. The project's own are under ""."""
    groups = poetry.get("group")
    tables = {"": poetry.get("dependencies"), "dev": poetry.get("dev-dependencies")}
    found = {name: list(_requirements(table)) for name, table in tables.items()}
    for name, group in groups.items() if isinstance(groups, dict) else ():
        found.setdefault(name, []).extend(_requirements(group.get("dependencies") if isinstance(group, dict) else None))
    return found


def locked_versions(locks: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """The version of each package that has only one, whatever the platform."""
    versions = defaultdict(set)
    for lock in locks:
        for package in lock["package"] if isinstance(lock.get("package"), list) else ():
            if isinstance(package, dict) and {"name", "version"} <= package.keys():
                versions[str(canonicalize_name(str(package["name"])))].add(str(package["version"]))
    return {name: min(own) for name, own in versions.items() if len(own) == 1}


def _requirements(table: object) -> Iterator[str]:
    """Leaves out Python itself, optional packages, and those from a path or a repository."""
    for name, given in table.items() if isinstance(table, dict) else ():
        settings = given if isinstance(given, dict) else {"version": given if isinstance(given, str) else "*"}
        if name != "python" and not settings.get("optional") and isinstance(settings.get("version"), str):
            if isinstance(settings.get("extras"), list):
                name = f"{name}[{','.join(map(str, settings['extras']))}]"
            pythons = (re.match(r"([<>=!~]+)(.*)", each) for each in _bounds(str(settings.get("python", "*"))))
            markers = [f'python_version {each[1]} "{each[2]}"' for each in pythons if each]
            markers += [f"({settings['markers']})"] if "markers" in settings else []
            requirement = name + ",".join(_bounds(settings["version"]))
            yield f"{requirement}; {' and '.join(markers)}" if markers else requirement


def _bounds(constraint: str) -> list[str]:
    """Rewrites `^1.2`, `~1.2` and `1.2` as pip's bounds. pip has no form for alternatives, which allow any."""
    bounds = []
    for sign, version in re.findall(r"([\^~<>=!]*)\s*(\d[\w.*]*)", constraint) if "|" not in constraint else ():
        numbers = [int(each) for each in re.findall(r"\d+", re.sub(r"[^\d.].*", "", version))]
        if sign in ("^", "~"):
            first_nonzero = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
            kept = first_nonzero if sign == "^" else min(1, len(numbers) - 1)
            bounds += [f">={version}", "<" + ".".join(map(str, [*numbers[:kept], numbers[kept] + 1]))]
        else:
            bounds.append(f"{'==' if sign in ('', '=') else sign}{version}")
    return bounds
