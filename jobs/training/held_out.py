"""Greedy evaluation of the weights that the rollout workers hold."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from repairgym.actors import GroupRequest, SampleReport
from repairgym.cluster.calls import fetch
from repairgym.common import FORMAT_VERSION, write_rows
from repairgym.envs import Chat, Env
from repairgym.jobs.console import progress, say
from repairgym.jobs.evaluation.statistics import pass_rate
from repairgym.jobs.training.workers import WorkerGroups
from repairgym.sandbox.judge import unrun
from repairgym.tasks import Task

TOO_LONG = "prompt_too_long"


@dataclass(frozen=True)
class Evaluation:
    """Tasks, and the policy's greedy attempt at each."""

    tasks: Sequence[Task]
    samples: Sequence[SampleReport]

    @property
    def passes(self) -> list[bool]:
        return [sample.verdict.status == "passed" for sample in self.samples]

    def summary(self) -> dict[str, Any]:
        leaks = [sample.leak for sample in self.samples if sample.leak is not None]
        return {
            **pass_rate(self.passes, [task.family for task in self.tasks]).as_json("pass_at_1"),
            "num_tasks": len(self.tasks),
            "well_formed": fmean(sample.form == "valid" for sample in self.samples),
            "prompts_too_long": sum(sample.stop_reason == TOO_LONG for sample in self.samples),
            "statuses": dict(Counter(sample.verdict.status for sample in self.samples)),
            **({"leak": fmean(leaks)} if leaks else {}),
        }

    def save(self, path: Path) -> None:
        """Writes the attempts as predictions that `repairgym grade` reads."""
        rows = (
            {"version": FORMAT_VERSION, "task_id": task.id, "completion": s.completion, "status": s.verdict.status}
            | ({} if s.edit is None else {"completion": s.edit, "feedback": s.completion})
            | ({} if s.transcript is None else {"ending": s.ending, "transcript": s.transcript})
            for task, s in zip(self.tasks, self.samples, strict=True)
        )
        write_rows(path, rows)


def evaluate(title: str, tasks: Sequence[Task], env: Env, chat: Chat, workers: WorkerGroups) -> Evaluation:
    """Samples and tests one greedy attempt at each task. A task whose prompt is too long counts as failed."""
    fitting = [task for task in tasks if env.fits(task, chat.count_tokens)]
    if len(fitting) < len(tasks):
        say(f"{title}: {len(tasks) - len(fitting)} prompts are longer than env.max_prompt_tokens, and count as failed")
    fitting.sort(key=lambda task: chat.count_tokens(env.messages(task)))
    samples, num_passed = dict[str, SampleReport](), 0
    with progress(title, len(fitting)) as advance:
        requests = [GroupRequest(task, (0,)) for task in fitting]
        for group in list(workers.sample_and_score(requests, env, temperature=0)) if requests else ():
            [sample] = fetch(group.reports.result())
            samples[group.task_id] = replace(sample, completion=env.config.reply_prefix + sample.completion)
            num_passed += sample.verdict.status == "passed"
            advance(f"{num_passed} passed")
    return Evaluation(tasks, [samples.get(task.id) or _too_long(task) for task in tasks])


def _too_long(task: Task) -> SampleReport:
    return SampleReport("", "missing", unrun(task, "patch_error", "the prompt is too long"), {}, 0, TOO_LONG, 0)
