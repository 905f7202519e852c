"""RepairGym's own routes, under /v1: they grade, score, repair and give feedback."""

import asyncio
from collections.abc import Sequence
from typing import Any, Self

from fastapi import APIRouter
from pydantic import Field, model_validator

from repairgym.actors import GroupRequest, Scorer
from repairgym.cluster.pools.calls import Call
from repairgym.common import InputError
from repairgym.common.schema import Record
from repairgym.envs import Episode, hinted
from repairgym.envs.feedback.editor import as_edit
from repairgym.jobs.api.backend import Backend
from repairgym.jobs.api.gate import ThreadedRoute
from repairgym.jobs.store import verdict_row
from repairgym.rewards import Attempt, CreditRule, execution_reward, leak_of, with_verdicts
from repairgym.rewards.models.examples import Ranking, change_of, preamble_of, span_texts
from repairgym.rewards.rules import detail_for
from repairgym.tasks import Detail, Identifier, Patch, PatchError, Prediction, Reply, Task, find_spans, write_diff

Json = dict[str, Any]


class TaskRequest(Record):
    """A request that brings a task, or names one of the server's."""

    task: Task | None = None
    task_id: Identifier | None = None
    """One of the server's tasks, in place of `task`."""

    def find(self, backend: Backend) -> Task:
        return backend.task(self.task or self.task_id or "")

    def find_for_model(self, backend: Backend, role: str) -> Task:
        backend.require(role)
        task, shows_code = self.find(backend), role not in backend.envs or backend.envs[role].shows_code
        if shows_code and task.repository is not None and task.context is None:
            raise InputError(
                f"task {task.id} needs a `context` to show a model; a run stores one for each that it used"
            )
        return task

    @model_validator(mode="after")
    def _names_one_task(self) -> Self:
        if (self.task is None) == (self.task_id is None):
            raise ValueError("give exactly one of `task` and `task_id`")
        return self


class RepairRequest(TaskRequest):
    """A task and one repair of it."""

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


class FeedbackRequest(TaskRequest):
    """A task and feedback on its bug."""

    feedback: str
    seed: int = Field(default=0, ge=0, lt=2**56)


class SamplingRequest(TaskRequest):
    """A task, and how to sample a model's replies to it."""

    samples: int = Field(default=1, ge=1, le=64)
    temperature: float = Field(default=0, ge=0, le=100)
    seed: int = Field(default=0, ge=0, lt=2**56)


def own_routes(backend: Backend) -> APIRouter:
    router = APIRouter(prefix="/v1", route_class=ThreadedRoute)

    @router.post("/grade")
    async def grade(request: RepairRequest, credit_for: CreditRule = "fixed", detail: Detail = "tests") -> Json:
        """Runs the tests on a repair. The reply is a row of `repairgym grade`'s results, with its partial `credit`.

        With `detail=credit`, tests that cannot change that may be left unrun. With `detail=status`, the first failure
        ends the run, and the credit is 0 or 1.
        """
        task = request.find(backend)
        if detail == "credit":
            detail = detail_for(1, credit_for)
        [verdict] = await backend.grade(task, await request.read(task), detail=detail)
        credit = float(verdict.status == "passed")
        if detail != "status":
            credit = await backend.credit(task, verdict, credit_for)
        return {"task_id": task.id, **verdict_row(verdict), "credit": credit, "credit_for": credit_for}

    @router.post("/score")
    async def score(request: RepairRequest) -> Json:
        """Scores a repair with no test run: `sequence` for all of it, and `spans` for its blocks of changed lines."""
        task, scores = request.find_for_model(backend, "scorer"), dict[str, Any]()
        patch = await request.read(task)
        attempt = Attempt(task, "", Reply(None, "valid", patch))
        if card := backend.cards.get("sequence_reward"):
            [scores["sequence"]] = await _rank(backend, task, "sequence_reward", [change_of(attempt, card.change)])
        if card := backend.cards.get("line_reward"):
            values = await _rank(backend, task, "line_reward", span_texts(task, patch, card.change))
            spans = zip(find_spans(patch, task.shown), values, strict=True)
            scores["spans"] = [{"diff": str(span), "score": value} for span, value in spans]
        return scores

    @router.post("/coffee-eval")
    async def coffee_eval(request: FeedbackRequest) -> Json:
        """The `score` of a feedback: the share of tests that the editor's fix passes when it follows it."""
        task = request.find_for_model(backend, "editor")
        editing, config = backend.config.editor, backend.envs["editor"].config
        assert editing is not None
        asked = GroupRequest(hinted(task, request.feedback), tuple(range(request.seed, request.seed + editing.edits)))
        episodes = await backend.play("editor", asked, editing.temperature, editing.top_p)
        edits = tuple(as_edit(episode.attempt, task, config) for episode in episodes)
        verdicts = await backend.grade(task, *(edit.reply.patch for edit in edits), wait=True)
        feedback = Attempt(task, request.feedback, Reply(None, "valid", Patch()), edits=edits)
        [judged] = with_verdicts([feedback], lambda _: verdicts)
        return {
            "score": execution_reward(judged, 1, "fail_to_pass"),
            "leak": leak_of(judged),
            "edits": list(map(_row, judged.edits)),
        }

    @router.post("/repair")
    async def repair(request: SamplingRequest) -> Json:
        """The model's `repairs`, each with its verdict and any diff. An agent's have its `ending` and `transcript`."""
        task = request.find_for_model(backend, "repair")
        config = backend.envs["repair"].config
        episodes = await _sample(backend, "repair", task, request)
        attempts = [as_edit(episode.attempt, task, config) for episode in episodes]
        verdicts = await backend.grade(task, *(attempt.reply.patch for attempt in attempts), wait=True)
        rows = list(map(_row, with_verdicts(attempts, lambda _: verdicts)))
        if config.agent is not None:
            for row, episode in zip(rows, episodes, strict=True):
                row.update(patch=episode.attempt.reply.patch.diff, ending=episode.ending, transcript=episode.transcript)
        return {"repairs": rows}

    @router.post("/feedback")
    async def feedback(request: SamplingRequest) -> Json:
        """What the feedback model says is wrong."""
        episodes = await _sample(backend, "feedback", request.find_for_model(backend, "feedback"), request)
        return {"feedback": [episode.attempt.text for episode in episodes]}

    return router


async def _sample(backend: Backend, role: str, task: Task, request: SamplingRequest) -> Sequence[Episode]:
    seeds = tuple(range(request.seed, request.seed + request.samples))
    episodes = await backend.play(role, GroupRequest(task, seeds), request.temperature)
    if not all(episode.turns for episode in episodes):
        length, limit = await backend.count_prompt(role, task), backend.config.max_prompt_tokens
        cause = f"max_prompt_tokens is {limit}" if length > limit else "the model's server refused it as too long"
        raise InputError(f"the prompt has {length} tokens, and {cause}")
    return episodes


async def _rank(backend: Backend, task: Task, kind: str, texts: list[str]) -> list[float]:
    ranking = Ranking(task.id, preamble_of(task, backend.cards[kind].reads), tuple(texts), ())
    limit = backend.config.max_prompt_tokens
    if len(ranking.preamble) + max(map(len, texts), default=0) > 4 * limit:
        raise InputError(f"the task and its change are too long for max_prompt_tokens={limit}")
    return await backend.call("scorer", Call(Scorer.rank, ranking, getattr(backend.config, kind)))


def _row(attempt: Attempt) -> Json:
    try:
        diff = write_diff(attempt.task.files, attempt.reply.patch.apply(attempt.task.files))
    except PatchError:
        diff = None
    return {"completion": attempt.text, "patch": diff, **verdict_row(attempt.verdict)}
