"""The `demonstrations` stage, BoostAPR's first: replies to imitate, kept only if their patch passes the tests."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from repairgym.actors import Demonstration, resolve_model_path
from repairgym.actors.rollout.actor import frozen_pool
from repairgym.common import read_rows
from repairgym.envs import Env, RepairEnv
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.grade import describe, grade_all
from repairgym.jobs.evaluation.run import EvalConfig, collect_episodes
from repairgym.jobs.recipes.stages import DemonstrationsStage, Teacher
from repairgym.jobs.store import RunFolder
from repairgym.jobs.training.editors import PooledPolicy
from repairgym.jobs.training.stages.runner import DEMONSTRATIONS_FILE, StageRunner
from repairgym.tasks import PatchError, Submission, Task, fence, read_predictions


class DemonstrationsRunner(StageRunner[DemonstrationsStage]):
    """Gathers demonstrations from the user's file, a teacher and the tasks' references, and verifies each."""

    def check(self) -> None:
        if self.stage.file is not None:
            list(read_predictions(self.stage.file.expanduser(), self.data.by_id))

    def run(self) -> dict[str, Any]:
        stage, env, sources = self.stage, RepairEnv(self.recipe.env), {}
        tasks, kept = self.data.choose(self.data.trainable, stage.tasks), dict[tuple[str, str], str]()
        if stage.teacher or stage.references or not stage.file:
            tasks = self.data.ready(tasks, self.name)

        def verify(source: str, offered: Sequence[Demonstration]) -> None:
            restated = [Demonstration(each.task, env.restate(each.task, each.reply)) for each in offered]
            counts = Counter(statuses := self._judge(f"{self.name}, from the {source}", restated))
            passing = (each for each, status in zip(restated, statuses, strict=True) if status == "passed")
            kept.update({(each.task.id, each.reply): source for each in passing})
            share = counts["passed"] / len(offered) if offered else None
            sources[source] = {"offered": len(offered), "kept": counts["passed"], "yield": share, "statuses": counts}
            say(f"{self.name}: the {source} gave {len(offered)}: {describe(counts)}")

        if stage.file is not None:
            verify("file", self._read_file(stage.file))
        if stage.teacher is not None:
            verify("teacher", self._ask(stage.teacher, tasks))
        if stage.references or not sources:
            covered = {task_id for task_id, _ in kept}
            verify("references", references(self.data.env, [task for task in tasks if task.id not in covered]))
        rows = [{"task_id": task, "completion": text, "source": source} for (task, text), source in kept.items()]
        self.store_demonstrations(rows)
        return {"kept": len(kept), "tasks_covered": len({task for task, _ in kept}), "sources": sources}

    def _read_file(self, path: Path) -> list[Demonstration]:
        """Reads the user's demonstrations, except those for held-out tasks or for prompts that are too long."""
        tasks = self.data.by_id
        predictions, own = list(read_predictions(path.expanduser(), tasks)), []
        named = {prediction.task_id for prediction in predictions}
        trainable = {task.id for task in self.data.ready([t for t in self.data.trainable if t.id in named], self.name)}
        for prediction in predictions:
            task, text = tasks[prediction.task_id], prediction.completion
            if text is None or self.recipe.env.reply_prefix:  # A whole reply would repeat the prefix.
                text = text or fence(prediction.patch or "", "diff")
                with suppress(PatchError):
                    text = RepairEnv(self.recipe.env).write(task, prediction.to_patch(task).apply(task.files))
            own += [Demonstration(task, text)] * (task.id in trainable)
        if len(own) < len(predictions):
            say(f"{path}: {len(predictions) - len(own)} are left out, because their tasks are held out or too long")
        return own

    def _ask(self, teacher: Teacher, tasks: list[Task]) -> list[Demonstration]:
        """Asks the teacher, caching replies as they come. A local teacher's workers live only for this call."""
        policy = teacher.open(self.recipe.env)
        # The prompts were measured in the policy's tokens, and the teacher's may be more.
        longest = max(policy.count_tokens(RepairEnv(self.recipe.env).messages(task)) for task in tasks)
        env = self.recipe.env.model_copy(update={"max_prompt_tokens": max(longest, 1), "entry_point": None})
        sampling = {"samples": teacher.attempts - 1, "temperature": teacher.temperature, "seed": self.recipe.seed}
        config = EvalConfig.model_validate({"model": teacher.model, "env": env, **sampling})
        with ExitStack() as stack:
            if teacher.endpoint is None:
                local = teacher.model_copy(update={"model": resolve_model_path(teacher.model)})
                pool = stack.enter_context(closing(frozen_pool(local, env, self.workers.plan["teacher"])))
                policy = PooledPolicy(pool, policy, teacher.rollout.max_samples)
            path = self.folder.stage_folder(self.name) / "replies.jsonl"
            episodes = collect_episodes(config, RepairEnv(env), tasks, policy, path)
        return [Demonstration(episode.attempt.task, episode.attempt.text) for episode in episodes.values()]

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
    rows = read_rows(folder.stage_folder(stage) / DEMONSTRATIONS_FILE)
    stored = (row.fields for row in rows)
    return [Demonstration(tasks[r["task_id"]], r.get("completion", ""), None, r.get("transcript")) for r in stored]


def references(env: Env, tasks: Sequence[Task]) -> list[Demonstration]:
    """The tasks' own demonstrations, for those that have one."""
    return [Demonstration(task, reply) for task in tasks if (reply := env.demonstration(task)) is not None]
