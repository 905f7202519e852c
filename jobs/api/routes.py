"""Our own routes."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from fastapi import APIRouter
from pydantic import Field, model_validator

from repairgym.actors.rollout.frozen import FrozenWorker
from repairgym.actors.scorer.worker import Scorer
from repairgym.cluster.calls import Call
from repairgym.common.errors import InputError
from repairgym.common.schema import Record
from repairgym.envs.editor import EditRequest
from repairgym.envs.env import Env
from repairgym.envs.episodes import EpisodeRequest
from repairgym.envs.feedback import FeedbackEnv
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.api.backend import Backend
from repairgym.jobs.api.parsing import ThreadedRoute
from repairgym.jobs.store.results import verdict_row
from repairgym.rewards.attempt import Attempt, with_verdicts
from repairgym.rewards.examples import Ranking, change_of, preamble_of, span_texts
from repairgym.rewards.leak import leak_of
from repairgym.rewards.rules import execution_reward, share_credited
from repairgym.tasks.diffs import write_diff
from repairgym.tasks.patch import Patch, PatchError
from repairgym.tasks.predictions import Prediction
from repairgym.tasks.replies import Reply
from repairgym.tasks.spans import find_spans
from repairgym.tasks.task import Identifier, Task

Json = dict[str, Any]


class AboutTask(Record):
    task: Task | None = None
    task_id: Identifier | None = None
    """One of the server's tasks, in place of `task`."""

    def find(self, backend: Backend) -> Task:
        return backend.task(self.task or self.task_id or "")

    @model_validator(mode="after")
    def _names_one_task(self) -> Self:
        if (self.task is None) == (self.task_id is None):
            raise ValueError("give exactly one of `task` and `task_id`")
        return self


class AboutRepair(AboutTask):
    patch: str | None = None
    """A unified diff."""
    files: dict[str, str] | None = None
    """The whole new text of each file."""
    completion: str | None = None
    """A model's reply, in any format."""

    async def read(self, task: Task) -> Patch:
        prediction = Prediction(task_id=task.id, patch=self.patch, files=self.files, completion=self.completion)
        return await asyncio.to_thread(prediction.to_patch, task)

    @model_validator(mode="after")
    def _has_one_repair(self) -> Self:
        if sum(each is not None for each in (self.patch, self.files, self.completion)) != 1:
            raise ValueError("give exactly one of `patch`, `files` and `completion`")
        return self


class AboutFeedback(AboutTask):
    feedback: str
    seed: int = Field(default=0, ge=0, lt=2**56)


class Asking(AboutTask):
    samples: int = Field(default=1, ge=1, le=64)
    temperature: float = Field(default=0, ge=0, le=100)
    seed: int = Field(default=0, ge=0, lt=2**56)


def own_routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1", route_class=ThreadedRoute)

    @router.post("/grade")
    async def grade(request: AboutRepair) -> Json:
        """Runs the tests on a repair. The reply is a row of `repairgym grade`'s results, with its partial `credit`."""
        task = request.find(backend)
        [verdict] = await backend.grade(task, await request.read(task))
        return {"task_id": task.id, **verdict_row(verdict), "credit": share_credited(task, verdict)}

    @router.post("/score")
    async def score(request: AboutRepair) -> Json:
        """The reward models' scores, with no test run: `sequence` for the patch, and one for each of its `spans`."""
        backend.need("scorer")
        task, scores = _shown(request.find(backend)), dict[str, Any]()
        attempt = Attempt(task, "", Reply(None, "valid", patch := await request.read(task)))
        if card := backend.cards.get("sequence_reward"):
            [scores["sequence"]] = await _rank(backend, task, "sequence_reward", [change_of(attempt, card.change)])
        if card := backend.cards.get("line_reward"):
            merits = await _rank(backend, task, "line_reward", span_texts(task, patch, card.change))
            spans = zip(find_spans(patch, task.shown), merits, strict=True)
            scores["spans"] = [{"diff": str(span), "score": merit} for span, merit in spans]
        return scores

    @router.post("/coffee-eval")
    async def coffee_eval(request: AboutFeedback) -> Json:
        """The `score` of a feedback: the share of tests that the editor's fix passes when it follows it."""
        backend.need("editor")
        task = _shown(request.find(backend))
        assert backend.config.editor is not None
        call = Call(FrozenWorker.edit, EditRequest(task, request.feedback, request.seed), backend.config.editor)
        edits = await backend.call("editor", call)
        verdicts = await backend.grade(task, *(edit.reply.patch for edit in edits), patient=True)
        feedback = Attempt(task, request.feedback, Reply(None, "valid", Patch()), edits=edits)
        [judged] = with_verdicts([feedback], lambda _: verdicts)
        return {"score": execution_reward(judged, 1), "leak": leak_of(judged), "edits": list(map(_row, judged.edits))}

    @router.post("/repair")
    async def repair(request: Asking) -> Json:
        """The model's `repairs`, each with its verdict and, if it applies, its diff."""
        backend.need("repair")
        task, env = _shown(request.find(backend)), RepairEnv(backend.envs["repair"])
        sampled = await _sample(backend, "repair", env, task, request)
        attempts = [replace(attempt, text=env.config.reply_prefix + attempt.text) for attempt in sampled]
        verdicts = await backend.grade(task, *(attempt.reply.patch for attempt in attempts), patient=True)
        return {"repairs": list(map(_row, with_verdicts(attempts, lambda _: verdicts)))}

    @router.post("/feedback")
    async def feedback(request: Asking) -> Json:
        """What the feedback model says is wrong."""
        backend.need("feedback")
        task, env = _shown(request.find(backend)), FeedbackEnv(backend.envs["feedback"])
        return {"feedback": [attempt.text for attempt in await _sample(backend, "feedback", env, task, request)]}

    return router


def _shown(task: Task) -> Task:
    if task.repository is not None and task.context is None:
        raise InputError(f"task {task.id} needs a `context` to show a model; a run's tasks.jsonl has one for each")
    return task


async def _sample(backend: Backend, role: str, env: Env, task: Task, asking: Asking) -> list[Attempt]:
    requests = [EpisodeRequest(task, asking.seed + number, asking.temperature) for number in range(asking.samples)]
    return await backend.call(role, Call(FrozenWorker.attempt, env, requests))


async def _rank(backend: Backend, task: Task, kind: str, texts: list[str]) -> list[float]:
    ranking = Ranking(task.id, preamble_of(task, backend.cards[kind].reads), tuple(texts), ())
    if len(ranking.preamble) + max(map(len, texts), default=0) > 4 * backend.config.max_prompt_tokens:
        raise InputError(
            f"the task and its change are too long for max_prompt_tokens={backend.config.max_prompt_tokens}"
        )
    return await backend.call("scorer", Call(Scorer.rank, ranking, getattr(backend.config, kind)))


def _row(attempt: Attempt) -> Json:
    files: Mapping[str, str] = attempt.task.files
    try:
        diff = write_diff(files, attempt.reply.patch.apply(files))
    except PatchError:
        diff = None
    return {"completion": attempt.text, "patch": diff, **verdict_row(attempt.verdict)}
