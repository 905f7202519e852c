"""The steps of `fix`, from the first run of the tests to a repair or an explanation."""

import re
from collections.abc import Iterator
from dataclasses import replace

from repairgym.common.errors import InputError
from repairgym.jobs.console import say
from repairgym.jobs.fixing.diagnosis import obstacle
from repairgym.jobs.fixing.models import ModelsConfig, open_feedback_model, open_repairer
from repairgym.jobs.fixing.project import Texts
from repairgym.jobs.fixing.search import Search, SearchConfig
from repairgym.jobs.fixing.suspects import find_suspects
from repairgym.jobs.fixing.trials import TIMED_OUT, Tester, Trial
from repairgym.jobs.fixing.trimming import trim
from repairgym.jobs.fixing.views import excerpt_of
from repairgym.tasks.edits import REPLACE, SEARCH

_TRACING_COST = 10
_MAX_EXPLAINED = 3
_CODE = re.compile(rf"^{SEARCH}.*?(^{REPLACE}|\Z)|^ *```.*?(^ *```+|\Z)|^(--- \S|@@ ).*", re.MULTILINE | re.DOTALL)


def examine(tester: Tester) -> tuple[Tester, Trial] | None:
    """How the tests fail, and a tester with time to trace them; None if they pass. Raises if no repair could help."""
    project = tester.project
    say(f"Running `{project.command}` in the sandbox")
    if (result := tester.run({})).status == "passed":
        return None
    if reason := obstacle(project, result.message):
        raise InputError(f"the test command cannot run in the sandbox: {reason}.\n\nAs it was, {result.message}")
    if not project.sources:
        raise InputError("found no Python, Java, C, C++ or JavaScript to repair, apart from tests and what git ignores")
    if result.message.startswith(TIMED_OUT) or result.status == "timeout":
        say(f"The tests were stopped after {tester.seconds:g} s. If they are slow, and not stuck, raise --timeout")
    else:
        tester = replace(tester, seconds=tester.seconds + _TRACING_COST * result.seconds)
    trial = tester.trace({})
    if not trial.failing:
        raise InputError("the tests failed once and then passed, so they cannot verify a repair")
    if reason := obstacle(project, "\n".join(test.message for test in trial.failing.values())):
        raise InputError(f"the test command cannot run in the sandbox: {reason}.\n\n{trial.failure}")
    say(f"As it is, {trial.summary}")
    return tester, trial


def find_repair(tester: Tester, original: Trial, models: ModelsConfig, config: SearchConfig) -> Texts | None:
    """What is returned has passed twice, the last time untraced and exactly as it will be written."""
    repairer = open_repairer(models)
    adviser = repairer.as_adviser() if models.feedback == "self" else open_feedback_model(models)
    search = Search(config, models, repairer, adviser, tester, original)
    for found in search.repairs():
        repair = trim(tester.project.texts({}), found, lambda changed: tester.trace(changed).mends(original))
        if tester.run(repair).status == "passed":
            return repair
        say("A repair passed once and then failed")
    say(f"Found no repair: {len(search.trials)} were tested. Nothing was changed.")
    return None


def explanations(tester: Tester, original: Trial, models: ModelsConfig) -> Iterator[str]:
    """Feedback on each of the likeliest suspects, without any code that the model adds."""
    adviser = open_feedback_model(models) or open_repairer(models).as_adviser()
    suspects, texts = find_suspects(tester.project, original), tester.project.texts({})
    say(f"{original.failure}\nSuspects: {', '.join(map(str, suspects))}")
    for suspect in suspects[:_MAX_EXPLAINED]:
        reply = adviser.advise(excerpt_of(suspect, texts).task, original.failure)
        if text := _CODE.sub("", reply or "").strip():
            yield f"{suspect}\n{text}\n"
