"""`fix --agent`: the model reads, tests and edits a copy of the project, and what it submits is verified."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from repairgym.common import write_rows
from repairgym.envs import AgentEnv, EpisodeRequest, GenerationRequest, Messages, Policy, Turn, run_episodes
from repairgym.envs.episodes import Adviser
from repairgym.envs.tools import ToolError
from repairgym.jobs.console import say
from repairgym.jobs.fixing.models import Model
from repairgym.jobs.fixing.project import Texts
from repairgym.jobs.fixing.search import checked, trim
from repairgym.jobs.fixing.source import Source
from repairgym.jobs.fixing.trials import CommandRunner, Trial
from repairgym.rewards import Attempt
from repairgym.sandbox import clipped
from repairgym.tasks import PatchError

_RULE = "Only your changes to existing source files are kept. Changes to tests, settings and new files are not."
_SHOWN_CHARS = 400


@dataclass
class Verifier:
    """Tests an agent's changes in a clean copy of the project, and keeps the repair once there is one."""

    runner: CommandRunner
    original: Trial
    repair: Texts | None = None
    last_changes: Mapping[str, str | None] = field(default_factory=dict)

    def problem_with(self, changes: Mapping[str, str | None]) -> str | None:
        """Returns why the changes are no repair, or None if they are one."""
        project, texts = self.runner.project, {}
        for path, text in changes.items():
            if text and path in project.sources:
                texts[path] = Source(text.encode(errors="surrogateescape"), project.sources[path].language).text
        left_out = f" (left out: {', '.join(others)})" if (others := [p for p in changes if p not in texts]) else ""
        try:
            trial = self.runner.trace(changed := checked(project.sources, texts))
        except (PatchError, UnicodeError) as error:
            return f"{error}{left_out}"
        if not trial.fixes(self.original):
            return f"{trial.summary}{left_out}:\n{trial.failure}"
        repair = trim(project.texts({}), changed, lambda fewer: self.runner.trace(fewer).fixes(self.original))
        if self.runner.run(repair).status != "passed":
            return "the tests passed once and then failed"
        self.repair = repair
        return None


class ProjectEnv(AgentEnv):
    """An agent's environment that refuses a submission until it repairs the project."""

    verifier: Verifier

    def fresh(self, *, lenient: bool | None = None) -> Self:
        env = super().fresh(lenient=lenient)
        env.verifier = self.verifier
        return env

    def result(self) -> Attempt:
        self.verifier.last_changes = self.session.changes()
        return super().result()

    def prepare(self) -> None:
        self.session.run(self.verifier.runner.preamble)

    def check_submission(self) -> None:
        if problem := self.verifier.problem_with(self.session.changes()):
            raise ToolError(f"this is not a repair yet, because {problem}")


@dataclass
class NarratedPolicy:
    """Prints each reply and each tool's answer as it comes, counts the tokens, and keeps the transcript up to date."""

    policy: Policy
    transcript: Path | None
    num_read: int = 0
    num_written: int = 0
    messages: Messages = field(default_factory=list)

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
            say(f"Turn {len(request.history) + 1}" + ", cut off by --max-reply-tokens" * (turn.stop_reason == "length"))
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
) -> Texts | None:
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
        if problem := verifier.problem_with(verifier.last_changes):
            say(f"Found no repair, and nothing was changed. The agent's work is not one, because {problem}")
    return verifier.repair
