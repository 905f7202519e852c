"""The `demonstrations` stage, BoostAPR's first: replies to imitate, kept only if their patch passes the tests."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from repairgym.actors import Demonstration, Group, GroupRequest
from repairgym.actors.episodes.worker import Player, Setup
from repairgym.actors.rollout.actor import frozen_pool
from repairgym.cluster.plan import beside_the_driver
from repairgym.cluster.pools.calls import Ref, fetch
from repairgym.common import FORMAT_VERSION, InputError, read_rows, write_rows
from repairgym.envs import Env, RepairEnv, sample_seeds
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.grade import describe, grade_all
from repairgym.jobs.recipes.stages import DemonstrationsStage, Teacher
from repairgym.jobs.store import Row, RunFolder, digest
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.jobs.training.stages.trajectories import Offered, offer_trajectories, rehearse
from repairgym.tasks import PatchError, Submission, Task, fence, read_predictions

_FILE = "demonstrations.jsonl"


class DemonstrationsRunner(StageRunner[DemonstrationsStage]):
    """Gathers demonstrations from the user's file, a teacher and the tasks' references, and verifies each.

    A demonstration is a list of replies. An agent's are played in a session, and anyone else's is a single one.
    """

    def check(self) -> None:
        if self.stage.file is not None and self._is_for_agent:
            offer_trajectories(self, self.stage.file.expanduser())
        elif self.stage.file is not None:
            list(read_predictions(self.stage.file.expanduser(), self.data.by_id))

    def run(self) -> dict[str, Any]:
        stage, sources, rows = self.stage, {}, dict[str, Row]()
        tasks = self.data.choose(self.data.trainable, stage.tasks)
        if stage.teacher or stage.references or not stage.file:
            tasks = self.data.ready(tasks, self.name)

        def verify(source: str, offered: Offered) -> None:
            passing, counts = self._verify(source, offered)
            share = len(passing) / len(offered) if offered else None
            sources[source] = {"offered": len(offered), "kept": len(passing), "yield": share, "statuses": counts}
            for each in passing:
                row = {"transcript": each.transcript} if each.transcript else {"completion": each.reply}
                rows[digest(each.task.id, row)] = {"task_id": each.task.id, **row, "source": source}

        if stage.file is not None:
            verify("file", self._read_file(stage.file.expanduser()))
        if stage.teacher is not None:
            verify("teacher", self._ask(stage.teacher, tasks))
        if stage.references or not sources:
            covered = {row["task_id"] for row in rows.values()}
            verify("references", self._references([task for task in tasks if task.id not in covered]))
        if not rows:
            raise InputError(f"{self.name}: no demonstration passed its tests; `references: true` adds the references")
        path = self.folder.stage_folder(self.name) / _FILE
        write_rows(path, ({"version": FORMAT_VERSION, **row} for row in rows.values()))
        return {"kept": len(rows), "tasks_covered": len({row["task_id"] for row in rows.values()}), "sources": sources}

    @property
    def _is_for_agent(self) -> bool:
        return self.recipe.env.agent is not None

    def _references(self, tasks: Sequence[Task]) -> Offered:
        if self._is_for_agent:
            return [(task, None) for task in tasks]
        return [(each.task, [each.reply]) for each in references(self.data.env, tasks)]

    def _read_file(self, path: Path) -> Offered:
        """Reads the user's demonstrations, except those for held-out tasks or for prompts that are too long."""
        if self._is_for_agent:
            found, tally = offer_trajectories(self, path)
            for line in tally.reasons():
                say(f"{path}: {line}")
            ready = {task.id for task in self.data.ready([task for task, _ in found], self.name)}
            return [(task, replies) for task, replies in found if task.id in ready]
        tasks, own = self.data.by_id, list[tuple[Task, list[str] | None]]()
        predictions = list(read_predictions(path, tasks))
        named = {prediction.task_id for prediction in predictions}
        trainable = {task.id for task in self.data.ready([t for t in self.data.trainable if t.id in named], self.name)}
        for prediction in predictions:
            task, text = tasks[prediction.task_id], prediction.completion
            if text is None or self.recipe.env.reply_prefix:  # A whole reply would repeat the prefix.
                text = text or fence(prediction.patch or "", "diff")
                with suppress(PatchError):
                    text = RepairEnv(self.recipe.env).write(task, prediction.to_patch(task).apply(task.files))
            if task.id in trainable:
                own.append((task, [text]))
        if len(own) < len(predictions):
            say(f"{path}: {len(predictions) - len(own)} are left out, because their tasks are held out or too long")
        return own

    def _ask(self, teacher: Teacher, tasks: Sequence[Task]) -> Offered:
        """Runs the teacher's episodes, and stores their replies as they come. The first of each task is greedy."""
        env, seed = self.data.env, self.seed
        if not self._is_for_agent:  # The prompts were measured in the policy's tokens, and the teacher's may be more.
            count = teacher.open(self.recipe.env).count_tokens
            longest = max((count(RepairEnv(self.recipe.env).messages(task)) for task in tasks), default=0)
            limits = {"max_prompt_tokens": max(longest, 1), "entry_point": None}
            env, seed = RepairEnv(self.recipe.env.model_copy(update=limits)), str(self.recipe.seed)
        wanted = {
            (task.id, number): (number, GroupRequest(task, (own,)))
            for task in tasks
            for number, own in enumerate(sample_seeds(seed, 0, 0, task, teacher.attempts))
        }
        store = self.folder.rows(self.name, "replies", "sample")
        store.fill(f"{self.name}, asking the teacher", wanted, partial(self._sample, teacher, env))
        rows = ((request.task, store[key]) for key, (_, request) in wanted.items())
        return [(task, row["replies"] if self._is_for_agent else [row["completion"]]) for task, row in rows]

    def _sample(self, teacher: Teacher, env: Env, wanted: list[tuple[int, GroupRequest]]) -> Iterator[Row]:
        """The teacher's workers live only for this call. After a failure, the replies under way are still stored."""
        plan, groups, failure = self.workers.plan, dict[Future[Ref[Group]], int](), None
        allocation = beside_the_driver("teacher", plan["episode"].run) if teacher.endpoint else plan["teacher"]
        with closing(frozen_pool(teacher.resolved, env.config, allocation)) as pool:
            for is_greedy in (True, False):
                own = [(number, request) for number, request in wanted if (number == 0) == is_greedy]
                setup = Setup(Player(pool, env), 0 if is_greedy else teacher.temperature)
                started = self.workers.episodes.transcribe([request for _, request in own], setup)
                groups |= zip(started, (number for number, _ in own), strict=True)
            for future in as_completed(groups):
                if future.cancelled():
                    continue
                if future.exception() is None:
                    [episode] = fetch(future.result()).episodes
                    replies = [turn.text for turn in episode.turns]
                    row = {"replies": replies} if self._is_for_agent else {"completion": "".join(replies)}
                    yield {"task_id": episode.attempt.task.id, "sample": groups[future], **row}
                elif failure is None:
                    failure = future.exception()
                    for each in groups:
                        self.workers.episodes.withdraw(each)
        if failure is not None:
            raise failure

    def _verify(self, source: str, offered: Offered) -> tuple[list[Demonstration], Counter[str]]:
        """Returns the demonstrations that pass, and a count of each status."""
        title, env = f"{self.name}, from the {source}", RepairEnv(self.recipe.env)
        if self._is_for_agent:
            return rehearse(self, title, offered)
        restated = [
            Demonstration(task, env.restate(task, reply)) for task, replies in offered for reply in replies or ()
        ]
        statuses = self._judge(title, restated)
        say(f"{self.name}: the {source} gave {len(offered)}: {describe(Counter(statuses))}")
        return [each for each, status in zip(restated, statuses, strict=True) if status == "passed"], Counter(statuses)

    def _judge(self, title: str, offered: Sequence[Demonstration]) -> list[str]:
        """Tests the very text that would be learnt, read as strictly as evaluation reads it."""
        replies = [self.data.env.read(each.task, each.reply) for each in offered]
        submissions = [
            Submission(each.task, reply.patch, detail="status") for each, reply in zip(offered, replies, strict=True)
        ]
        verdicts, statuses = grade_all(submissions, self.workers.executor, title), list[str]()
        for each, reply, verdict in zip(offered, replies, verdicts, strict=True):
            is_long = len(self.data.chat.reply_ids(each.reply)) > self.recipe.env.max_reply_tokens
            flaw = "wrong_format" if reply.form != "valid" else "too_long" if is_long else None
            statuses.append(flaw if flaw and verdict.status == "passed" else verdict.status)
        return statuses


def read_demonstrations(folder: RunFolder, stage: str, tasks: Mapping[str, Task]) -> list[Demonstration]:
    stored = (row.fields for row in read_rows(folder.stage_folder(stage) / _FILE))
    return [Demonstration(tasks[r["task_id"]], r.get("completion", ""), None, r.get("transcript")) for r in stored]


def references(env: Env, tasks: Sequence[Task]) -> list[Demonstration]:
    """The tasks' own demonstrations, for those that have one."""
    return [Demonstration(task, reply) for task in tasks if (reply := env.demonstration(task)) is not None]
