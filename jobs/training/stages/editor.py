"""The `editor` stage, which trains a faithful editor: one whose edit is as good or as bad as the feedback."""

from collections.abc import Sequence
from typing import Any

from repairgym.actors import Demonstration
from repairgym.common import InputError
from repairgym.envs import GREEDY, Chat, EditRequest, RepairEnv, feedback_of, hinted
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.grade import grade_all
from repairgym.jobs.evaluation.statistics import pass_rate
from repairgym.jobs.recipes.stages import EditorStage
from repairgym.jobs.store import PROMPTING_FILE, write_json
from repairgym.jobs.training.batches import DemonstrationSource
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.tasks import Submission, Task

_KEYWORDS = {True: "[Correct]\n", False: "[Wrong]\n"}


class EditorRunner(StageRunner[EditorStage]):
    """Trains an editor by SFT, and measures how its pass rate depends on the feedback."""

    def run(self) -> dict[str, Any]:
        assert self.recipe.editor is not None
        name, env = self.name, RepairEnv(self.recipe.editor.env)
        chat = Chat(self.start_model, env.config)
        examples = editor_examples(self.data.preparer.with_code(self.data.sets.train, name), self.stage, env)
        fitting = [each for each in examples if env.fits(each.task, chat.count_tokens)]
        if not fitting:
            raise InputError(f"{name}: every prompt is longer than editor.env.max_prompt_tokens")
        num_long = len(examples) - len(fitting)
        if num_long:
            say(f"{name}: {num_long} of {len(examples)} examples are over editor.env.max_prompt_tokens, and left out")
        training = self.train(self.stage, fitting, DemonstrationSource(env, chat, self.workers.scorer))
        write_json(self.folder.model_of(name) / PROMPTING_FILE, env.config.prompting)
        return {"examples": len(fitting), **training, "held_out": self._judge()}

    def _judge(self) -> dict[str, Any]:
        """Greedy pass@1 under each kind of feedback, on held-out tasks that have both kinds, and with none on all."""
        preparer = self.data.preparers[None]
        held_out = preparer.with_code(self.data.sets.held_out, self.name)
        held_out += [task for task in self.data.sets.held_out if task.id in preparer.left_out]
        self.start_editor(self.name)
        rates = {}
        paired = [task for task in held_out if len({each.correct for each in task.feedback}) == 2]
        for kind, scored in (("correct", paired), ("wrong", paired), ("none", held_out)):
            tasks = [task for task in scored if task.id not in preparer.left_out]
            given = [None if kind == "none" else feedback_of(task, correct=kind == "correct") for task in tasks]
            requests = [EditRequest(task, own.text if own else None) for task, own in zip(tasks, given, strict=True)]
            edits = self.workers.edit(requests, GREEDY)
            patches = [Submission(edit.task, edit.reply.patch, detail="status") for [edit] in edits]
            verdicts = grade_all(patches, self.workers.executor, f"{self.name}, feedback: {kind}")
            passes = {task.id: verdict.status == "passed" for task, verdict in zip(tasks, verdicts, strict=True)}
            if scored:
                rate = pass_rate([passes.get(task.id) for task in scored], [task.family for task in scored])
                rates[kind] = {**rate.as_json("pass_at_1"), "num_tasks": len(scored)}
        shown = ", ".join(f"{kind} {rate['pass_at_1']:.1%}" for kind, rate in rates.items())
        say(f"{self.name}: held-out pass@1 by feedback: {shown}")
        return rates


def editor_examples(tasks: Sequence[Task], stage: EditorStage, env: RepairEnv) -> list[Demonstration]:
    examples = []
    for task in tasks:
        for each in task.feedback:
            repair = each.repair or (task.reference if each.correct else None)
            if repair and (each.correct or stage.feedback == "both"):
                keyword = _KEYWORDS[each.correct] if stage.keywords else ""
                examples.append(Demonstration(hinted(task, each.text), keyword + env.write(task, repair)))
    has_wrong = any(not each.correct and each.repair for task in tasks for each in task.feedback)
    if not examples or (stage.feedback == "both" and not has_wrong):
        lacking = "wrong feedback" if examples else "feedback"
        raise InputError(f"an editor stage needs tasks with {lacking}; `repairgym tasks add-feedback` writes it")
    return examples
