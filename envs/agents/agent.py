"""The agent environment: the policy reads, tests and edits a working copy with tools, and its diff is graded."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, Self

from repairgym.envs.agents.scripts import reference_calls
from repairgym.envs.agents.tool_calls import answer_with_calls, describe_in_text, read_calls, write_call
from repairgym.envs.agents.tools import ToolError, call_tool, load_tools
from repairgym.envs.agents.visible_tests import FailedTests, describe_failure
from repairgym.envs.config import EnvConfig
from repairgym.envs.env import Draft, Env
from repairgym.envs.policy import Messages
from repairgym.envs.slots import Slots
from repairgym.rewards import Attempt
from repairgym.sandbox import LocalGrader, Session, clipped
from repairgym.sandbox.sessions.changes import Work
from repairgym.tasks import HarborTests, Patch, Reply, Task, fence, read_fenced_diff, split_lines
from repairgym.tasks.verdict import TestResult, Verdict

AGENT_ENDINGS = ("done", "max_turns", "prompt_too_long", "max_seconds", "disk_mb", "gave_up", "history_rewritten")
_INSTRUCTION = "Fix the bug in the project. Look at its files and change them with your tools, and then submit."
_OPEN_INSTRUCTION = "Do the task below with your tools, and then submit."
_NO_CALL = "Your reply has no tool call."
_NO_CHANGE = "the agent changed no file"
_Line = tuple[str, str]
"""A changed line of a diff, with its sign, and before that the header that names its file."""


class AgentEnv(Env):
    """Gives the policy tools in a session. The attempt's text is the final diff, and not one of the replies."""

    shows_code = False

    def __init__(self, config: EnvConfig, *, lenient: bool = False) -> None:
        super().__init__(config, lenient=lenient)
        assert config.agent is not None
        self.settings = config.agent
        self._sandbox: LocalGrader | None = None
        self._session: Session | None = None
        self._num_turns, self._work = 0, Work()
        self._authors: dict[_Line, int] = {}
        self._uses = Counter(dict.fromkeys([*load_tools(config.agent.tools), "invalid"], 0))

    def in_sandbox(self, sandbox: LocalGrader, slots: Slots | None = None) -> Self:
        bound = self.fresh()
        bound._sandbox, bound.slots = sandbox, slots or Slots(sandbox.max_sessions)
        return bound

    def fresh(self, *, lenient: bool | None = None) -> Self:
        env = super().fresh(lenient=lenient)
        env._sandbox, env.slots = self._sandbox, self.slots
        return env

    def messages(self, task: Task) -> Messages:
        parts = [_OPEN_INSTRUCTION if isinstance(task.tests, HarborTests) else _INSTRUCTION]
        if self.settings.tool_format == "text":
            tools = load_tools(self.settings.tools).items()
            parts.append(describe_in_text({name: ([*t.arguments.model_fields], t.description) for name, t in tools}))
        hint = [] if task.hint is None else [f"Feedback: {task.hint}"]
        return self.config.messages(task, "\n\n".join(filter(None, [*parts, task.description.strip(), *hint])))

    def read(self, task: Task, text: str) -> Reply:
        """Reads the diff and the notes that `result` gave."""
        if (patch := read_fenced_diff(text)) is None:
            return Reply(None, "missing", Patch(problem="\n".join(filter(None, [_NO_CHANGE, text]))))
        return Reply("diff", "malformed" if patch.problem else "valid", patch)

    def demonstration(self, task: Task) -> None:
        """An agent's demonstration has several turns, which `script` gives."""

    def script(self, task: Task, sources: Mapping[str, str]) -> list[str] | None:
        """Replies that make the reference repair, if the task has one that applies."""
        calls = reference_calls(task, sources, self.settings.tools)
        return None if calls is None else [write_call(call, self.settings.tool_format) for call in calls]

    def typical_texts(self, task: Task) -> list[str]:
        """Text like that of the task's episodes, from which a new model's tokenizer can be learnt."""
        failure = Verdict("failed", (TestResult("0", "failed", message="AssertionError: the last value compared was"),))
        shown = [task.files[path] for path in task.reference or () if path in task.files]
        return [*(self.script(task, task.files) or ()), *shown, describe_failure(task, failure), "Done."]

    def reset(self, task: Task, seed: int) -> Messages:
        assert self._sandbox is not None, "an agent's environment needs `in_sandbox`"
        self._session = self._sandbox.open_session(task, self.settings)
        self.prepare()
        if "shell" in self.settings.tools:
            self._session.start_git()
        return self.messages(task)

    def prepare(self) -> None:
        """A subclass may set up the new session here."""

    def check_submission(self) -> None:
        """A subclass may raise ToolError here, so that the agent is told why and works on."""

    def step(self, reply: str) -> Messages | None:
        session, tools, results = self.session, load_tools(self.settings.tools), []
        parameters = {name: list(tool.arguments.model_fields) for name, tool in tools.items()}
        answer = answer_with_calls(reply, self.settings.tool_format, parameters)
        calls = read_calls(answer, self.settings.tool_format, parameters)
        self._uses["invalid"] += not calls
        has_submitted, failure = False, None
        for call in calls:
            try:
                output = call_tool(tools, call, session)
                if call.name == "test":
                    failure = output if isinstance(output, FailedTests) else None
                if call.name == "submit":
                    self.check_submission()
                    has_submitted = True
                self._uses[call.name] += 1
            except ToolError as error:
                output = f"Error: {error}."
                self._uses["invalid"] += 1
            results.append(clipped(output, self.settings.max_output_chars))
            if has_submitted or session.spent:
                break
        only_read = {"view", "search", "submit"}.intersection(self.settings.tools)  # Not a user's of that name.
        if any(call.name not in only_read for call in calls):
            self._note_changes()
        self._num_turns += 1
        self.draft = Draft(self.task, session.sources, self._work.diff, failure, self._num_turns) if failure else None
        if has_submitted or session.spent:
            self.ending = "done" if has_submitted else str(session.spent)
            return None
        if self.settings.tool_format == "text" or not results:
            return [{"role": "user", "content": "\n\n".join(results or [_NO_CALL])}]
        return [{"role": "tool", "content": result} for result in results]

    def result(self) -> Attempt:
        diff = [fence(self._work.diff, "diff")] if self._work.diff else []
        text = "\n".join([*diff, *self._work.notes])
        lines = split_lines(text)
        spans = zip(_changed_lines(lines), accumulate(map(len, lines), initial=0), lines, strict=False)
        authors = tuple((at, at + len(line), self._authors[key]) for key, at, line in spans if key in self._authors)
        return Attempt(self.task, text, self.read(self.task, text), authors=authors, tool_uses=dict(self._uses))

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        return [tool.schema for tool in load_tools(self.settings.tools).values()]

    @property
    def session(self) -> Session:
        assert self._session is not None
        return self._session

    def _note_changes(self) -> None:
        """Each changed line belongs to the turn since which it has been in the diff."""
        self._work = self.session.work()
        keys = filter(None, _changed_lines(split_lines(self._work.diff)))
        self._authors = {key: self._authors.get(key, self._num_turns) for key in keys}


def _changed_lines(lines: list[str]) -> Iterator[_Line | None]:
    """For each line of a diff, its key if it adds or removes text."""
    header = ""
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        header = line + following if line.startswith("--- ") and following.startswith("+++ ") else header
        yield (header, line) if line[0] in "+-" and line not in split_lines(header) else None
