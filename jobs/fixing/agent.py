"""`fix --agent`: the model reads, tests and edits a copy of the project, and what it submits is verified."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from repairgym.common import write_rows
from repairgym.envs import AgentEnv, EpisodeRequest, GenerationRequest, Messages, Policy, Turn, run_episodes
from repairgym.envs.agents.tools import ToolError
from repairgym.envs.episodes import Adviser
from repairgym.jobs.console import say
from repairgym.jobs.fixing.models import Model
from repairgym.jobs.fixing.scope import is_code, is_resource, is_test_path
from repairgym.jobs.fixing.search import broken_rule
from repairgym.jobs.fixing.source import Source
from repairgym.jobs.fixing.trials import CommandRunner, Trial
from repairgym.rewards import Attempt
from repairgym.sandbox import clipped, measure_coverage
from repairgym.sandbox.grading.protection import patched_files
from repairgym.sandbox.sessions.changes import Work
from repairgym.tasks import Changes, Patch, mode_of
from repairgym.tasks.patches.git_headers import quoted
from repairgym.tasks.patches.patch import FileEdit

_RULE = "Your changes to tests, to their data and to settings are not kept."
_SHOWN_CHARS = 400


@dataclass
class Verifier:
    """Tests an agent's changes in a clean copy of the project, and keeps the repair once there is one."""

    runner: CommandRunner
    original: Trial
    repair: Changes | None = None
    work: Work = field(default_factory=Work)
    """What the agent has done, when it was last looked at."""
    left_out: list[str] = field(default_factory=list)

    def problem_with(self, work: Work) -> str | None:
        """Returns why the work is no repair, or None if it is one."""
        self.work, project, task = work, self.runner.project, self.runner.task
        changes = {path: text for path, text in work.changes.items() if self._may_change(path)}
        graded = patched_files(task, _patch_of(changes), project.tree)
        changes = {path: text for path, text in changes.items() if path in graded}
        ours = {path.name for path in self.runner.linked}
        self.left_out = [quoted(path) for path in work.changes if path not in changes and path not in ours]
        left_out = f" (left out: {', '.join(self.left_out)})" if self.left_out else ""
        if problem := self._broken_rule(changes):
            return f"{problem}{left_out}"
        patch = _patch_of(changes)
        trial = Trial({}, measure_coverage(project.grader, task, patch))
        if not trial.fixes(self.original):
            return f"{trial.summary}{left_out}:\n{trial.failure}"
        if self.runner.run_patch(patch).status != "passed":
            return "the tests passed once and then failed"
        self.repair = changes
        return None

    def _may_change(self, path: str) -> bool:
        project = self.runner.project
        if project.only or path in project.sources:
            return path in project.sources
        if is_test_path(path) or any(path == each.name for each in self.runner.linked):
            return False
        if not project.copy.is_tracked(path):  # What the set-up command has made is not the user's.
            return not os.path.lexists(project.copy.root / path) or (project.copy.root / path).is_dir()
        if (project.copy.root / path).is_symlink() or not project.tree.get(path):
            return True
        return not is_code(path) and is_resource(path, project.tree)

    def _broken_rule(self, changes: Changes) -> str | None:
        sources = self.runner.project.sources
        for path in changes.keys() & sources.keys():
            if (text := changes[path]) is not None:
                after = Source(text.encode(errors="surrogateescape"), sources[path].language).text
                if problem := broken_rule(path, sources[path], after):
                    return problem
        return None if changes else "it changes no source file"


def _patch_of(changes: Changes) -> Patch:
    edits = (
        FileEdit(path, None, data="") if text is None else FileEdit(None, path, data=text, mode=mode_of(text))
        for path, text in changes.items()
    )
    return Patch(tuple(edits))


class ProjectEnv(AgentEnv):
    """An agent's environment that refuses a submission until it repairs the project."""

    verifier: Verifier

    def fresh(self, *, lenient: bool | None = None) -> Self:
        env = super().fresh(lenient=lenient)
        env.verifier = self.verifier
        return env

    def result(self) -> Attempt:
        self.verifier.work = self.session.work()
        return super().result()

    def prepare(self) -> None:
        self.session.run(self.verifier.runner.preamble)

    def check_submission(self) -> None:
        if problem := self.verifier.problem_with(self.session.work()):
            raise ToolError(f"this is not a repair yet, because {problem}")


@dataclass
class NarratedPolicy:
    """Prints each reply and each tool's answer as it comes, counts the tokens, and keeps the transcript up to date."""

    policy: Policy
    transcript: Path | None
    num_read: int = 0
    num_written: int = 0
    messages: Messages = field(default_factory=list)
    in_lock_step = True

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int:
        return self.policy.count_tokens(messages, history)

    def generate(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Turn]]:
        [request] = requests
        self.messages = self.messages or request.messages
        self.record(request.messages)
        [(_, turn)] = self.policy.generate(requests)
        if turn.stop_reason != "prompt_too_long":
            reply = [{"role": "assistant", "content": turn.text}]
            self.num_read += self.count_tokens(request.messages, request.history)
            self.num_written += len(turn.action_ids) or self.count_tokens(reply)
            cut_off = ", cut off by --max-reply-tokens" if turn.stop_reason == "length" else ""
            say(f"Turn {len(request.history) + 1}{cut_off}")
            self.record([*request.messages, *reply])
        yield 0, turn

    def record(self, messages: Messages) -> None:
        for message in messages[len(self.messages) :]:
            text = "".join(c for c in clipped(message["content"], _SHOWN_CHARS) if c.isprintable() or c in "\n\t")
            say(textwrap.indent(text.strip("\n"), "  " if message["role"] == "assistant" else "  | ", lambda _: True))
        self.messages = messages
        if self.transcript is not None:
            write_rows(self.transcript, messages)


def repair_as_agent(
    runner: CommandRunner,
    original: Trial,
    model: Model,
    issue: str,
    transcript: Path | None,
    adviser: Adviser | None = None,
) -> Changes | None:
    """Runs one greedy episode. If a limit ends it, the changes so far are tried."""
    project, verifier, policy = runner.project, Verifier(runner, original), NarratedPolicy(model.policy, transcript)
    allowed = f"Change only {', '.join(project.only)}." if project.only else _RULE
    parts = [issue.strip(), f"`{project.command}` fails:\n{original.failure}", allowed]
    task = runner.task.model_copy(update={"description": "\n\n".join(filter(None, parts))})
    assert model.env.agent is not None
    limits = model.env.agent.model_copy(update={"command_seconds": task.limits.wall_seconds})
    env = ProjectEnv(model.env.model_copy(update={"agent": limits}))
    env.verifier = verifier
    [(_, episode)] = run_episodes(env.in_sandbox(project.grader), [EpisodeRequest(task)], policy, adviser=adviser)
    policy.record([*env.messages(task), *episode.transcript] if episode.turns else policy.messages)
    is_exact = all(turn.action_ids for turn in episode.turns)
    counts = f"{policy.num_read:,} tokens read and {policy.num_written:,} written"
    say(f"{len(episode.turns)} turns, with {'' if is_exact else 'about '}{counts}")
    if verifier.repair is None:
        limit = {"max_turns": "--max-turns", "prompt_too_long": "--max-prompt-tokens"}.get(episode.ending)
        say(f"The agent was stopped by {limit or f'the limit {episode.ending}'}")
        if problem := verifier.problem_with(verifier.work):
            say(f"Found no repair, and nothing was changed. The agent's work is not one, because {problem}")
    if verifier.repair is not None:
        protected = [f"Left out, as it may not change: {', '.join(verifier.left_out)}"] if verifier.left_out else []
        for note in (*verifier.work.notes, *protected):
            say(note)
    return verifier.repair
