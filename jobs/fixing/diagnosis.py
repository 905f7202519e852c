"""Tells a test command that cannot run in the sandbox from tests that fail."""

import re
from pathlib import PurePosixPath

from repairgym.jobs.fixing.project import Project

_INSTALL = (
    "Install it in a virtual environment and give that with --venv, or install it with --setup COMMAND, "
    "or name a Docker --image that has it"
)
_WHERE = "The command runs in a copy of {root}, without what git ignores; give paths relative to that folder"
_NO_MODULE = re.compile(r"(?:^(?:E +)?ModuleNotFoundError|python[\d.]*): No module named '?([\w.]+)", re.M)
_NO_PACKAGE = re.compile(r"Cannot find (?:module|package) '([^'./][^']*)'")
_NO_PROGRAM = re.compile(r"^(?:\S*sh|make): (?:\d+: |line \d+: )?(.+?): (?:(?:command )?not found|No such file)", re.M)
_NO_TESTS = re.compile(
    r"^ERROR: (?:file or directory )?not found|^[= ]*(?:no tests ran|\d+ deselected) in |^NO TESTS RAN"
    r"|^\S*python[\d.]*: can't open file|^\S*sh: \d+: (?:can't cd|cannot open)|^make: .*No (?:rule to make|targets)"
    r"|^ImportError: Start directory is not importable",
    re.M,
)
_BAD_USE = re.compile(
    r"^(?:py.?test|__main__.py|python -m pytest): error: unrecognized arguments"
    r"|^sh: (?:\d+|-c): .*[Ss]yntax error|\Ait exited with status 126",
    re.M,
)
_NO_NETWORK = re.compile("Temporary failure in name resolution|Network is unreachable|EAI_AGAIN")


def obstacle(project: Project, output: str) -> str | None:
    """Why no repair could help, and what would."""
    for module in _NO_MODULE.findall(output):
        if ignored := _ignored(project, module):
            return f"{ignored} is ignored by git, so it was not copied. Track it, or make it with --setup COMMAND"
        if not _is_own(project, module.partition(".")[0]):
            return f"it has no Python module {module}. {_INSTALL}"
    if found := _NO_PACKAGE.search(output):
        return f"it has no package {found[1]}. Run `npm install` in the project, or give that as --setup"
    if found := _NO_PROGRAM.search(output):
        where = f"{_WHERE.format(root=project.root)}. For a program: " * ("/" in found[1])
        return f"it has no {found[1]}. {where}{_INSTALL}"
    if _NO_TESTS.search(output):
        return f"it finds no tests. {_WHERE.format(root=project.root)}"
    if _BAD_USE.search(output):
        return "it is refused as it stands. Check --test, and that the environment has any plugin that it needs"
    if _NO_NETWORK.search(output):
        return "it has no network. Fetch what is needed with --setup COMMAND, or leave those tests out of --test"
    return None


def _is_own(project: Project, name: str) -> bool:
    return any(name in PurePosixPath(path.removesuffix(".py")).parts for path in project.tree if path.endswith(".py"))


def _ignored(project: Project, module: str) -> str | None:
    stem = module.replace(".", "/")
    patterns = [f"{top}{stem}{end}" for top in ("", "src/") for end in (".py", ".*so", "/__init__.py")]
    found = (str(file.relative_to(project.root)) for pattern in patterns for file in project.root.glob(pattern))
    return next((path for path in found if path not in project.tree), None)
