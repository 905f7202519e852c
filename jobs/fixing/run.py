"""The steps of `fix`, from the first run of the tests to a repair or an explanation."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from repairgym.common import InputError
from repairgym.jobs.console import say
from repairgym.jobs.fixing.models import ModelsConfig, open_feedback_model, open_repairer
from repairgym.jobs.fixing.project import Project, Texts
from repairgym.jobs.fixing.search import Search, trim
from repairgym.jobs.fixing.suspects import find_suspects
from repairgym.jobs.fixing.trials import TIMED_OUT, CommandRunner, Trial
from repairgym.jobs.fixing.views import excerpt_of
from repairgym.tasks import REPLACE, SEARCH

_TRACING_COST = 10
_MAX_EXPLAINED = 3
_CODE = re.compile(rf"^{SEARCH}.*?(^{REPLACE}|\Z)|^ *```.*?(^ *```+|\Z)|^(--- \S|@@ ).*", re.MULTILINE | re.DOTALL)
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


def examine(runner: CommandRunner) -> tuple[CommandRunner, Trial] | None:
    """Runs the tests as they are. Returns None if they pass, and raises if no repair could help.

    Otherwise it returns a runner with extra time for tracing, and the failing run.
    """
    project = runner.project
    say(f"Running `{project.command}` in the sandbox")
    if (result := runner.run({})).status == "passed":
        return None
    if reason := diagnose_environment(project, result.message):
        raise InputError(f"the test command cannot run in the sandbox: {reason}.\n\nAs it was, {result.message}")
    if not project.sources:
        raise InputError(
            "found no code to repair, apart from tests and what git ignores. "
            "Languages other than Python, Java, C, C++ and JavaScript need --agent"
        )
    if result.message.startswith(TIMED_OUT) or result.status == "timeout":
        say(f"The tests were stopped after {runner.seconds:g} s. If they are slow, and not stuck, raise --timeout")
    else:
        runner = replace(runner, seconds=runner.seconds + _TRACING_COST * result.seconds)
    trial = runner.trace({})
    if not trial.failing:
        raise InputError("the tests failed once and then passed, so they cannot verify a repair")
    if reason := diagnose_environment(project, "\n".join(test.message for test in trial.failing.values())):
        raise InputError(f"the test command cannot run in the sandbox: {reason}.\n\n{trial.failure}")
    say(f"As it is, {trial.summary}")
    return runner, trial


def find_repair(runner: CommandRunner, original: Trial, models: ModelsConfig) -> Texts | None:
    """Returns a repair that has passed twice, the second time untraced and exactly as it will be written."""
    repairer = open_repairer(models)
    feedback_model = repairer.for_feedback() if models.feedback == "self" else open_feedback_model(models)
    search = Search(models, repairer, feedback_model, runner, original)
    for found in search.repairs():
        repair = trim(
            runner.project.texts({}), found, lambda changed: runner.trace_after(changed, original).fixes(original)
        )
        if runner.run(repair).status == "passed":
            return repair
        say("A repair passed once and then failed")
    say(f"Found no repair: {len(search.trials)} were tested. Nothing was changed.")
    return None


def explanations(runner: CommandRunner, original: Trial, models: ModelsConfig) -> Iterator[str]:
    """Feedback on each of the likeliest suspects, without any code that the model adds."""
    feedback_model = open_feedback_model(models) or open_repairer(models).for_feedback()
    suspects, texts = find_suspects(runner.project, original), runner.project.texts({})
    say(f"{original.failure}\nSuspects: {', '.join(map(str, suspects))}")
    for suspect in suspects[:_MAX_EXPLAINED]:
        reply = feedback_model.write_feedback(excerpt_of(suspect, texts).task, original.failure)
        if text := _CODE.sub("", reply or "").strip():
            yield f"{suspect}\n{text}\n"


def diagnose_environment(project: Project, output: str) -> str | None:
    """Tells a command that cannot run in the sandbox from tests that fail. Returns the cause and a remedy, or None."""
    for module in _NO_MODULE.findall(output):
        if ignored := _ignored(project, module):
            return f"{ignored} is ignored by git, so it was not copied. Track it, or make it with --setup COMMAND"
        own = (PurePosixPath(path.removesuffix(".py")).parts for path in project.tree if path.endswith(".py"))
        if not any(module.partition(".")[0] in parts for parts in own):
            return f"it has no Python module {module}. {_INSTALL}"
    if found := _NO_PACKAGE.search(output):
        return f"it has no package {found[1]}. Run `npm install` in the project, or give that as --setup"
    if found := _NO_PROGRAM.search(output):
        where = f"{_WHERE.format(root=project.root)}. For a program: " if "/" in found[1] else ""
        return f"it has no {found[1]}. {where}{_INSTALL}"
    if _NO_TESTS.search(output):
        return f"it finds no tests. {_WHERE.format(root=project.root)}"
    if _BAD_USE.search(output):
        return "it is refused as it stands. Check --test, and that the environment has any plugin that it needs"
    if _NO_NETWORK.search(output):
        return "it has no network. Fetch what is needed with --setup COMMAND, or leave those tests out of --test"
    return None


def _ignored(project: Project, module: str) -> str | None:
    stem = module.replace(".", "/")
    patterns = [f"{top}{stem}{end}" for top in ("", "src/") for end in (".py", ".*so", "/__init__.py")]
    found = (str(file.relative_to(project.root)) for pattern in patterns for file in project.root.glob(pattern))
    return next((path for path in found if path not in project.tree), None)
