"""The execution reward for other trainers: `trl_reward` for TRL, and `compute_score` for verl.

Tests run in a sandbox on this machine or, given `url`, on a `repairgym serve`. A failure of ours raises.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import requests
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from repairgym.common import InfrastructureError, InputError, as_input_error, reraise
from repairgym.common.schema import validating
from repairgym.rewards.attempt import Attempt
from repairgym.rewards.rules import CreditRule, check_rule, detail_for, execution_reward, reward_of, with_unrepaired
from repairgym.sandbox import LocalGrader
from repairgym.tasks import Submission, Task, load_tasks, read_reply

Label = Task | Mapping[str, Any] | str | int
"""A task, as an object or as JSON, or its id."""
_CONCURRENCY = 32
_NUM_TRIES = 8
_REPLY_SECONDS = 3600
_graders: dict[int, LocalGrader] = {}


def trl_reward(
    *,
    url: str | None = None,
    tasks: str | None = None,
    partial_credit: float = 1.0,
    column: str = "task",
    credit_for: CreditRule = "fixed",
) -> Callable[..., list[float]]:
    """A function for `reward_funcs`. The data set's `column` holds tasks as JSON, or ids of `tasks` or the server's."""

    compute = partial(compute_score, "", url=url, tasks=tasks, partial_credit=partial_credit, credit_for=credit_for)

    def repair(completions: Sequence[Any], **columns: Any) -> list[float]:
        if column not in columns:
            raise InputError(f"the data set needs a column {column!r}, with each task as JSON or its id")

        def score(completion: Any, label: Label) -> float:
            text = completion if isinstance(completion, str) else completion[-1].get("content") or ""
            return compute(text, label)["score"]

        with ThreadPoolExecutor(_CONCURRENCY) as threads:
            return list(threads.map(score, completions, columns[column]))

    return repair


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Label,
    extra_info: object = None,
    *,
    url: str | None = None,
    tasks: str | None = None,
    partial_credit: float = 1.0,
    credit_for: CreditRule = "fixed",
    **_: object,
) -> dict[str, float]:
    """verl's custom reward function. `acc` is whether every test passed."""
    task, detail = read_label(ground_truth), detail_for(partial_credit, check_rule(credit_for))
    if isinstance(task, str) and (tasks or not url):
        if not tasks or task not in _tasks_by_id(tasks):
            raise InputError(f"there is no task {task!r}; give the `tasks` that have it, or the task itself as JSON")
        task = _tasks_by_id(tasks)[task]
    if url or isinstance(task, str):
        named = {"task_id": task} if isinstance(task, str) else {"task": task.model_dump(mode="json")}
        query = {"credit_for": credit_for, "detail": detail}
        row = _post(f"{str(url).rstrip('/')}/v1/grade", query, {**named, "completion": solution_str})
        if row.get("credit_for") != credit_for:
            raise InputError(f"{url} did not give credit for `{credit_for}` tests; run the same release on the server")
        has_passed = row["status"] == "passed"
        return {"score": reward_of(has_passed, row["credit"], partial_credit), "acc": float(has_passed)}
    reply = read_reply(solution_str, task.shown)
    [verdict] = _grader().grade([Submission(task, reply.patch, detail=detail)])
    attempt = Attempt(task, solution_str, reply, verdict.or_raise(task))
    if partial_credit:
        [attempt] = with_unrepaired([attempt], _grader(), credit_for)
    return {"score": execution_reward(attempt, partial_credit, credit_for), "acc": float(verdict.status == "passed")}


def read_label(label: Label) -> Task | str:
    if isinstance(label, str) and label.lstrip().startswith("{"):
        with as_input_error("the label is not valid JSON", ValueError):
            label = json.loads(label)
    if isinstance(label, Mapping):
        with validating("the label is no task"):
            return Task.model_validate({name: value for name, value in label.items() if value is not None})
    return label if isinstance(label, Task) else str(label)


@cache
def _tasks_by_id(source: str) -> dict[str, Task]:
    return {task.id: task for task in load_tasks(source)}


def _grader() -> LocalGrader:
    """This process's own grader, since a trainer may fork. It starts no sandbox until it is used."""
    return _graders.get(os.getpid()) or _graders.setdefault(os.getpid(), LocalGrader())


@retry(
    retry=retry_if_exception_type(InfrastructureError),
    wait=wait_exponential(max=60),
    stop=stop_after_attempt(_NUM_TRIES),
    reraise=True,
)
def _post(url: str, query: Mapping[str, str], body: Mapping[str, Any]) -> Any:
    token = os.environ.get("REPAIRGYM_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    problem = f"the server gave no verdict in {_NUM_TRIES} tries"
    with reraise(InfrastructureError, problem, requests.ConnectionError, requests.Timeout):
        reply = requests.post(url, params=query, json=body, headers=headers, timeout=(10, _REPLY_SECONDS))
    if reply.status_code >= 500:
        raise InfrastructureError(f"{problem}: {reply.text[:500]}")
    if not reply.ok:
        raise InputError(f"the server refused the request: {reply.text[:500]}")
    return reply.json()
