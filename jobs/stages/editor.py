"""Trains the faithful editor: its edit is to be as good or as bad as the feedback."""

from collections.abc import Sequence
from typing import Any

from repairgym.actors.rollout.worker import Demonstration
from repairgym.envs.chat import Chat
from repairgym.envs.editor import GREEDY, Advice, Editor
from repairgym.envs.feedback import feedback_of, hinted
from repairgym.envs.repair import RepairEnv
from repairgym.jobs.console import say
from repairgym.jobs.feeds import DemonstrationFeed
from repairgym.jobs.folders import write_json
from repairgym.jobs.grade import grade_all
from repairgym.jobs.run_folder import PROMPTING_FILE
from repairgym.jobs.stages.kinds import EditorStage
from repairgym.jobs.stages.run import Run
from repairgym.jobs.statistics import pass_rate
from repairgym.tasks.errors import InputError
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Submission

_KEYWORDS = {True: "[Correct]\n", False: "[Wrong]\n"}


def train_editor(run: Run, name: str, stage: EditorStage) -> dict[str, Any]:
    config, model = run.recipe.editor, stage.model or run.model_of(run.recipe.parent_of(name))
    assert config is not None
    env, chat = RepairEnv(config.env), Chat(model, config.env)
    examples = editor_examples(run.sets.train, stage, env)
    fitting = [each for each in examples if chat.count_tokens(env.messages(each.task)) <= env.config.max_prompt_tokens]
    if not fitting:
        raise InputError(f"{name}: every prompt is longer than editor.env.max_prompt_tokens")
    if num_long := len(examples) - len(fitting):
        say(f"{name}: {num_long} of {len(examples)} examples are over editor.env.max_prompt_tokens, and are left out")
    feed = DemonstrationFeed(fitting, stage.batch_tasks, f"{run.recipe.seed}/{name}", env, run.roles, model)
    training = run.train(name, stage, model, feed)
    write_json(run.folder.model_of(name) / PROMPTING_FILE, env.config.prompting)
    return {"examples": len(fitting), **training, "held_out": _judge(run, name, run.start_editor(name))}


def editor_examples(tasks: Sequence[Task], stage: EditorStage, env: RepairEnv) -> list[Demonstration]:
    examples = [
        Demonstration(hinted(task, each.text), _KEYWORDS[each.correct] * stage.keywords + env.write(task, repair))
        for task in tasks
        for each in task.feedback
        if (repair := each.repair or (task.reference if each.correct else None))
        if each.correct or stage.feedback == "both"
    ]
    has_wrong = any(not each.correct and each.repair for task in tasks for each in task.feedback)
    if not examples or (stage.feedback == "both" and not has_wrong):
        lacking = "wrong feedback" if examples else "feedback"
        raise InputError(f"an editor stage needs tasks with {lacking}; `repairgym tasks add-feedback` writes it")
    return examples


def _judge(run: Run, name: str, editor: Editor) -> dict[str, Any]:
    """Greedy pass@1 under each kind of feedback, on the held-out tasks that have both kinds, and with none on all."""
    held_out, rates = run.sets.held_out, {}
    paired = [task for task in held_out if len({each.correct for each in task.feedback}) == 2]
    for kind, tasks in (("correct", paired), ("wrong", paired), ("none", held_out)):
        given = [None if kind == "none" else feedback_of(task, correct=kind == "correct") for task in tasks]
        advice = [Advice(task, own.text if own else None) for task, own in zip(tasks, given, strict=True)]
        patches = [Submission(edit.task, edit.reply.patch) for [edit] in editor.follow(advice, GREEDY)]
        verdicts = grade_all(patches, run.roles.executor, f"{name}, feedback: {kind}")
        if tasks:
            rate = pass_rate([verdict.status == "passed" for verdict in verdicts], [task.family for task in tasks])
            rates[kind] = {"pass_at_1": rate.value, "interval": [rate.low, rate.high], "num_tasks": len(tasks)}
    say(f"{name}: held-out pass@1 by feedback: " + ", ".join(f"{k} {r['pass_at_1']:.1%}" for k, r in rates.items()))
    return rates
