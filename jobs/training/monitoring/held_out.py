"""Greedy evaluation of the weights that the rollout workers hold."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from repairgym.actors import GroupRequest, SampleReport
from repairgym.cluster.errors import WorkDropped
from repairgym.cluster.pools.calls import fetch
from repairgym.common import FORMAT_VERSION, write_rows
from repairgym.envs import Chat, Env
from repairgym.jobs.console import progress, say
from repairgym.jobs.evaluation.preparation import Preparer
from repairgym.jobs.evaluation.statistics import pass_rate
from repairgym.jobs.store import verdict_row
from repairgym.jobs.training.workers import WorkerGroups
from repairgym.sandbox.grading.judge import unrun
from repairgym.tasks import Task

TOO_LONG = "prompt_too_long"


@dataclass(frozen=True)
class Evaluation:
    """Tasks, and the policy's greedy attempt at each."""

    tasks: Sequence[Task]
    samples: Sequence[SampleReport]
    left_out: Mapping[str, str]
    """The cause for each task that could not be prepared. Such a task is not among `tasks`."""
    unattempted: Sequence[Task] = ()
    """Those tasks. A score counts them as not passed, so that it never rests on the others alone."""

    @property
    def passes(self) -> list[bool]:
        return [sample.verdict.status == "passed" for sample in self.samples]

    @property
    def passes_by_id(self) -> dict[str, bool]:
        return {task.id: passed for task, passed in zip(self.tasks, self.passes, strict=True)}

    def summary(self) -> dict[str, Any]:
        leaks = [sample.leak for sample in self.samples if sample.leak is not None]
        scores = [*self.passes, *(None for _ in self.unattempted)]
        return {
            **pass_rate(scores, [task.family for task in (*self.tasks, *self.unattempted)]).as_json("pass_at_1"),
            "num_tasks": len(scores),
            "left_out": dict(self.left_out),
            "well_formed": fmean(sample.form == "valid" for sample in self.samples),
            "prompts_too_long": sum(sample.stop_reason == TOO_LONG for sample in self.samples),
            "statuses": dict(Counter(sample.verdict.status for sample in self.samples)),
            **({"leak": fmean(leaks)} if leaks else {}),
        }

    def save(self, path: Path) -> None:
        """Writes the attempts with their verdicts. `repairgym grade` reads the rows as predictions."""
        rows = (
            {"version": FORMAT_VERSION, "task_id": task.id, "completion": s.completion, **verdict_row(s.verdict)}
            | ({} if s.edit is None else {"completion": s.edit, "feedback": s.completion})
            | ({} if s.transcript is None else {"ending": s.ending, "transcript": s.transcript})
            for task, s in zip(self.tasks, self.samples, strict=True)
        )
        write_rows(path, rows)


def evaluate(
    title: str, tasks: Sequence[Task], env: Env, chat: Chat, workers: WorkerGroups, preparer: Preparer
) -> Evaluation:
    """Samples and tests one greedy attempt at each task. A task whose prompt is too long counts as failed."""
    ready, samples = list[Task](), dict[str, SampleReport]()
    for window in preparer.windows(tasks, title):
        ready += window
        fitting = [task for task in window if env.fits(task, chat.count_tokens)]
        fitting.sort(key=lambda task: chat.count_tokens(env.messages(task)))
        num_passed = sum(sample.verdict.status == "passed" for sample in samples.values())
        requests = [GroupRequest(task, (0,)) for task in fitting]
        with progress(title, len(tasks), len(ready) - len(fitting)) as advance:
            groups = list(workers.sample_and_score(requests, env, temperature=0)) if requests else []
            for task, group in zip(fitting, groups, strict=True):
                try:
                    [sample] = fetch(group.reports.result())
                except WorkDropped:
                    if not preparer.can_prepare(task):  # Its environment was evicted, and has not come back.
                        continue
                    # It may have shared a call with such a task. If it fails alone too, the failure is ours.
                    [alone] = workers.sample_and_score([GroupRequest(task, (0,))], env, temperature=0)
                    [sample] = fetch(alone.reports.result())
                samples[task.id] = replace(sample, completion=env.config.reply_prefix + sample.completion)
                num_passed += sample.verdict.status == "passed"
                advance(f"{num_passed} passed")
    ready = [task for task in ready if task.id not in preparer.left_out]
    if len(samples) < len(ready):
        say(f"{title}: {len(ready) - len(samples)} prompts are longer than env.max_prompt_tokens, and count as failed")
    left_out = {task.id: preparer.left_out[task.id] for task in tasks if task.id in preparer.left_out}
    if left_out:
        say(f"{title}: {len(left_out)} of {len(tasks)} tasks could not be prepared, and count as not passed")
    attempts = [samples.get(task.id) or _too_long(task) for task in ready]
    return Evaluation(ready, attempts, left_out, [task for task in tasks if task.id in left_out])


def _too_long(task: Task) -> SampleReport:
    return SampleReport("", "missing", unrun(task, "patch_error", "the prompt is too long"), {}, 0, TOO_LONG, 0)
