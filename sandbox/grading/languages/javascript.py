"""JavaScript, on Node.js."""

import json
import re

from repairgym.sandbox.containers.command import HARNESS, ROOT, Command
from repairgym.sandbox.containers.container import guest_source
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.controls import blank_comments_and_strings
from repairgym.sandbox.grading.reports import Harness
from repairgym.tasks import AssertTests

TOOLS = ("node",)
_RUNTIME_MB = 96
_NAME = re.compile(r"(?<![\w$])(?<![^.]\.)[A-Za-z_$][\w$]*+", re.ASCII)
_DECLARATION = re.compile(r"\b(?:function\*?|class|const|let|var)(?:\s++([\w$]++)|\s*+\{([^{}]*+)\})")
_TEST_FUNCTION = re.compile(
    r"^(?:(?:const|let|var) ((?:test|check)\w*+) = (?:async )?(?:function ?)?\(\)"
    r"|(?:async )?function ((?:test|check)\w*+) ?\(\))",
    re.MULTILINE,
)
_ASYNCHRONOUS = re.compile(r"\b(?:set(?:Timeout|Interval|Immediate)|queueMicrotask|nextTick|then|async|Promise)\b")
_KEYWORDS = frozenset(
    """arguments await break case catch class const continue debugger default delete do else enum eval export extends
    false finally for function if implements import in instanceof interface let new null package private protected
    public return static super switch this throw true try typeof undefined var void while with yield $""".split()  # noqa: SIM905
)
_HARNESS_NAMES = frozenset({"console", "require", "module", "exports"})
_GLOBALS = frozenset(
    """Array BigInt Boolean Buffer Date Error Function Infinity JSON Map Math NaN Number Object Promise RangeError
    Reflect RegExp Set String Symbol TypeError globalThis isFinite isNaN parseFloat parseInt process queueMicrotask
    setImmediate setInterval setTimeout structuredClone""".split()  # noqa: SIM905
)


def program(candidate: Candidate) -> Command:
    entry = f"{ROOT}/{candidate.task.entry_path}"
    candidate.build(Command(argv=("node", "--check", entry)))
    stack = f"--stack-size={min(candidate.task.limits.memory_mb, 1024) << 10}"
    return Command(argv=(*_node(candidate), stack, entry), runtime_mb=_RUNTIME_MB)


def asserts(candidate: Candidate, tests: AssertTests) -> Harness:
    task, script = candidate.task, f"{HARNESS}/harness.js"
    cases = [_calling_its_tests(case) for case in tests.cases]
    text = "\n".join([tests.setup, *cases])
    used = set(_NAME.findall(text)) - _KEYWORDS
    own = {name for files in (task.files, task.reference or {}) for name in _declared(files.get(task.entry_path, ""))}
    # A repair cannot give the tests its own version of a built-in object, or of a helper from the prelude.
    given = used & _declared(tests.prelude) - own
    job = {
        "entry": f"{ROOT}/{task.entry_path}",
        "prelude": tests.prelude,
        "setup": tests.setup,
        "given": sorted(given),
        "taken": sorted(used - given - _HARNESS_NAMES - (_GLOBALS - own)),
        "constructed": dict.fromkeys(re.findall(r"\b(?:new|instanceof|extends)\s++([\w$]++)", text), True),
        "waits": bool(_ASYNCHRONOUS.search(text + tests.prelude)),
    }

    def harness(done: list[str]) -> Command:
        secret = json.dumps({**job, "cases": [(str(n), case) for n, case in enumerate(cases) if str(n) not in done]})
        files = {script: guest_source("harness.js")}
        return Command(argv=(*_node(candidate), script), files=files, secret=secret, runtime_mb=_RUNTIME_MB)

    return harness


def _declared(code: str) -> set[str]:
    return {name for names in _DECLARATION.findall(code) for name in _NAME.findall(" ".join(names))}


def _calling_its_tests(case: str) -> str:
    """Appends a call to each test function that the case defines but never calls, or it would test nothing."""
    names = _NAME.findall(blank_comments_and_strings(case))
    idle = [name for pair in _TEST_FUNCTION.findall(case) if names.count(name := "".join(pair)) == 1]
    return case + "".join(f"\n;await {name}()" for name in idle)


def _node(candidate: Candidate) -> tuple[str, ...]:
    return "node", f"--max-old-space-size={candidate.task.limits.memory_mb}"
