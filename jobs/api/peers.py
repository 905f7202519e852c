"""The routes that other trainers expect: SandboxFusion's, which verl calls, and OpenRLHF's remote reward."""

import asyncio
import base64
import re
from typing import Any, Literal, Self

from fastapi import APIRouter
from pydantic import Base64Bytes, BaseModel, Field, model_validator

from repairgym.actors import Executor
from repairgym.cluster.pools.calls import Call
from repairgym.common import InputError
from repairgym.jobs.api.backend import Backend
from repairgym.jobs.api.gate import ThreadedRoute
from repairgym.rewards import CreditRule
from repairgym.rewards.rules import detail_for
from repairgym.rewards.trainers import read_label
from repairgym.sandbox import Program, ProgramRun
from repairgym.tasks import Language, Limits, Patch, RelativePath, Task, read_reply

_LANGUAGES: dict[str, Language] = {"python": "python", "c": "c", "cpp": "cpp", "java": "java", "nodejs": "javascript"}
_SPECIAL_TOKEN = re.compile(r"(<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</s>|<eos>|<pad>|<end_of_turn>|\[PAD\])$")
_MAX_QUERIES = 1024


class RunCode(BaseModel):
    """A program to run. Limits above the server's are lowered; `compile_timeout` and other fields are ignored."""

    code: str
    language: Literal["python", "c", "cpp", "java", "nodejs"]
    stdin: str | None = None
    run_timeout: float = Field(default=10, gt=0)
    memory_limit_MB: int | None = None
    files: dict[RelativePath, Base64Bytes | None] = {}
    fetch_files: list[RelativePath] = []

    def program(self, ours: Limits) -> Program:
        seconds, memory = min(self.run_timeout, ours.cpu_seconds), self.memory_limit_MB or -1
        limits = {
            "cpu_seconds": seconds,
            "wall_seconds": min(seconds, ours.wall_seconds or seconds),
            "memory_mb": ours.memory_mb if memory < 0 else min(max(memory, 16), ours.memory_mb),
        }
        files = {path: data for path, data in self.files.items() if data is not None}
        language, wanted = _LANGUAGES[self.language], tuple(self.fetch_files)
        return Program(language, self.code, self.stdin or "", ours.model_copy(update=limits), files, wanted)


class Queries(BaseModel):
    """A batch from OpenRLHF. Each query is a prompt followed by the policy's reply."""

    query: list[str] = Field(max_length=_MAX_QUERIES)
    prompts: list[str]
    labels: list[str | int | dict[str, Any]]

    def read(self, backend: Backend) -> tuple[list[Task], list[Patch]]:
        tasks = [backend.task(read_label(label)) for label in self.labels]
        replies = map(reply_in, self.query, self.prompts)
        return tasks, [read_reply(reply, task.shown).patch for reply, task in zip(replies, tasks, strict=True)]

    @model_validator(mode="after")
    def _are_parallel(self) -> Self:
        if not len(self.query) == len(self.prompts) == len(self.labels):
            raise ValueError("query, prompts and labels must have one length")
        return self


def peer_routes(backend: Backend) -> APIRouter:
    router = APIRouter(route_class=ThreadedRoute)

    @router.get("/v1/ping")
    async def ping() -> str:
        return "pong"

    @router.post("/run_code")
    async def run_code(request: RunCode) -> dict[str, Any]:
        """SandboxFusion's route. The status is 200 whatever the code did, and 504 where it is worth trying again."""
        program = request.program(backend.config.limits)
        run = await backend.call("executor", Call(Executor.run_program, program), backend.config.queue_seconds)
        return _fusion_reply(program, run)

    @router.post("/get_reward")
    async def get_reward(request: Queries, credit_for: CreditRule = "fixed") -> dict[str, Any]:
        """OpenRLHF's remote reward. Each label is a task's id, or a task as JSON."""
        tasks, patches = await asyncio.to_thread(request.read, backend)
        detail = detail_for(1, credit_for)
        graded = [backend.grade(*each, wait=True, detail=detail) for each in zip(tasks, patches, strict=True)]
        verdicts = [verdict for [verdict] in await asyncio.gather(*graded)]
        passed = [float(verdict.status == "passed") for verdict in verdicts]
        applied = [float(verdict.status != "patch_error") for verdict in verdicts]
        rewards = await asyncio.gather(
            *(backend.credit(*each, credit_for) for each in zip(tasks, verdicts, strict=True))
        )
        return {"rewards": rewards, "scores": passed, "extra_logs": {"passed": passed, "applied": applied}}

    return router


def reply_in(query: str, prompt: str) -> str:
    """Cuts the reply out of a query. The two were decoded together, which may have changed the prompt's spaces."""
    kept, wanted = [at for at, character in enumerate(query) if not character.isspace()], "".join(prompt.split())
    if (start := "".join(query[at] for at in kept).find(wanted)) < 0:
        raise InputError("a query does not hold its prompt, so its reply cannot be told from the buggy code")
    begin, end = kept[start + len(wanted) - 1] + 1 if wanted else 0, len(query)
    while token := _SPECIAL_TOKEN.search(tail := query[max(end - 64, begin) : end].rstrip()):
        end = max(end - 64, begin) + len(tail) - len(token[0])
    return query[begin:end]


def _fusion_reply(program: Program, run: ProgramRun) -> dict[str, Any]:
    def result(seconds: float, code: int | None, stdout: str, stderr: str, status: str = "Finished") -> dict[str, Any]:
        return {"status": status, "execution_time": seconds, "return_code": code, "stdout": stdout, "stderr": stderr}

    is_compiled, outcome, ran = program.language in ("c", "cpp", "java"), run.outcome, None
    built = result(run.build_seconds, int(outcome is None), "", run.build_error or "")
    if outcome is not None:
        status = {None: "Finished", "timeout": "TimeLimitExceeded"}.get(outcome.limit, "Error")
        ran = result(outcome.seconds, outcome.exit_code, outcome.stdout, outcome.stderr, status)
    files = {path: base64.b64encode(data).decode() for path, data in outcome.collected.items()} if outcome else {}
    return {
        "status": "Success" if outcome and outcome.limit is None and outcome.exit_code == 0 else "Failed",
        "message": outcome.limit or "" if outcome else "",
        "compile_result": built if is_compiled else None,
        "run_result": ran or (None if is_compiled else built),
        "executor_pod_name": None,
        "files": files,
    }
