"""Run folders for the report's tests, written by the scorer, the audit and the logs that write real ones."""

from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from types import SimpleNamespace

from repairgym.actors.group import SampleReport
from repairgym.actors.scorer.worker import Scorer
from repairgym.common.rows import write_rows
from repairgym.envs import repair_env
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.store.folders import read_json, write_json
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.jobs.store.run_log import RunLog
from repairgym.jobs.training.batches import EpisodeSource, TrainState
from repairgym.jobs.training.monitoring.held_out import Evaluation
from repairgym.rewards.attempt import Attempt
from repairgym.rewards.registry import LearnedReward
from repairgym.rewards.spans.placement import spread
from repairgym.tasks import verdict
from repairgym.tasks.replies.reply import read_reply, write_reply
from repairgym.tasks.sources import save_tasks
from support import asserts_task, group_of, read_lines

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><b>bold</b><!-- {{ 6 * 7 }} &amp; \ud83d"
SHOWN = MARKUP[:-2]
TASK = asserts_task("a = 1\nb = 2\nc = 3\n", "assert a == 5").model_copy(update={"description": f"Say {SHOWN}"})
FIX = {"main.py": "a = 5\nb = 2\nc = 4\n"}
RIGHT, WRONG = write_reply(TASK.files, FIX, "edits"), write_reply(TASK.files, {"main.py": "a = 7\n"}, "whole")
UNFIT = "<<<<<<< SEARCH\nb = 2\nc = 9\n=======\nb = 2\nc = 4\n>>>>>>> REPLACE"
METRICS = {"step_seconds": 2.0, "rollout_seconds": 0.5, "kl": float("nan")}


def attempt_of(text, status="passed", message=""):
    attempt = Attempt(TASK, text, read_reply(text, TASK.shown))
    judged = verdict.Verdict.of([verdict.TestResult("0", status, message=message)])
    return attempt if status == "not_run" else replace(attempt, verdict=judged)


def score(attempts, scores, weight=1):
    """The summary and the reports of a group, to which a reward model gave these scores."""
    reward, scorer = LearnedReward(sequence="any", weight=weight), Scorer()
    scorer._rewards[reward] = lambda _: scores
    action_ids = [tuple(range(len(attempt.text))) for attempt in attempts]
    ends = tuple(tuple(range(1, len(attempt.text) + 1)) for attempt in attempts)
    _, summary, reports = scorer.score(group_of(attempts, action_ids, ends), [reward])
    return summary, [(TASK.id, report) for report in reports]


def recipe_of(overrides=()):
    return load_recipe("boostapr-micro", ["logging.tensorboard=false", *overrides])


@contextmanager
def running(path, recipe):
    """Yields the folder and the log of a run that has begun."""
    folder = RunFolder(path)
    with folder.locked(), closing(RunLog(folder, recipe)) as log:
        folder.adopt(recipe, [])
        save_tasks(folder.training_tasks, [TASK])
        yield folder, log


def take_steps(log, steps, credits=(0.5, -0.125)):
    """Each step has a repair that passes, with these credits for its two spans, and one with markup that fails."""
    attempts = (attempt_of(RIGHT), attempt_of(f"```\n{MARKUP}\n```", "failed", MARKUP))
    summary, samples = score(attempts, [spread(attempts[0], credits), -1.0], weight=2)
    for step in steps:
        log.step("ppo", step, METRICS, [summary], samples)


def make_run(path, num_steps=12, overrides=()):
    with running(path, recipe_of(overrides)) as (_, log):
        take_steps(log, range(1, num_steps + 1))
    return path


def make_audited_run(path, *, is_exploited, num_steps=12):
    """Half of each step's tested samples pass, while the reward of the untested ones climbs.

    If the reward `is_exploited`, that of the tested ones climbs too.
    """
    recipe = recipe_of(["stages.ppo.audit.window=4", "stages.ppo.group_size=2"])
    source, state = EpisodeSource(recipe.stages[-1], SimpleNamespace(env=repair_env(recipe.env)), None), TrainState()
    with running(path, recipe) as (folder, log):
        for state.step in range(1, num_steps + 1):
            drift = state.step / 4 * is_exploited
            tested, stored = score([attempt_of(RIGHT), attempt_of(WRONG, "failed")], [3 + drift, -1 + drift])
            untested, _ = score([attempt_of(RIGHT, "not_run")] * 2, [float(state.step)] * 2)
            metrics = source.after_step(summaries := [tested, untested, untested], state)
            log.step("ppo", state.step, METRICS | metrics, summaries, stored)
        with folder.new_checkpoint("ppo", state.step, asdict(state)):
            pass
    return path


def numbered_tasks(count):
    return [TASK.model_copy(update={"id": f"bug/{n}", "description": f"Mend the wheel{n}."}) for n in range(count)]


def evaluate(path, stage, tasks, passing, gain_over=None):
    """Finishes a stage whose replies pass on the tasks with these numbers."""
    attempts = [attempt_of(RIGHT) if n in passing else attempt_of(WRONG, "failed", "a is 7") for n in range(len(tasks))]
    gain = {"gain": {"over": gain_over, "value": 0, "interval": [0, 0]}} if gain_over else {}
    store_evaluation(path, stage, tasks, [(attempt.text, attempt.verdict) for attempt in attempts], **gain)


def store_evaluation(path, stage, tasks, replies, **more):
    """Finishes a stage, with a reply and its verdict for each task."""
    evaluation = Evaluation(tasks, [SampleReport(text, "valid", own, {}, 1, "stop", 0) for text, own in replies], {})
    save_tasks(path / "eval/tasks.jsonl", tasks)
    evaluation.save(path / f"eval/{stage}.jsonl")
    write_json(path / f"stages/{stage}/result.json", result := {"name": stage, **evaluation.summary(), **more})
    write_json(path / "summary.json", {"stages": [*(read_json(path / "summary.json") or {}).get("stages", []), result]})


def finish(path):
    """Finishes every stage. The last has a gain, a benchmark, and one held-out reply that followed feedback."""
    for stage in recipe_of().order:
        write_json(path / f"stages/{stage}/result.json", {"name": stage})
    save_tasks(path / "eval/tasks.jsonl", [TASK])
    reply = {"task_id": "t", "completion": "```\na = 5\n```", "status": "passed", "feedback": f"Try {MARKUP}"}
    write_rows(path / "eval/ppo.jsonl", [reply])
    rate = {"pass_at_1": 0.5, "interval": [0.25, 0.75], "num_tasks": 12}
    gain = {"over": "sft", "value": 0.1, "interval": [-0.05, 0.25]}
    result = {"name": "ppo", **rate, "gain": gain, "benchmarks": {"quixbugs": rate | {"pass_at_1": 0.375}}}
    write_json(path / "summary.json", {"stages": [result]})
    return path


def rewrite(path, change):
    write_rows(path, [change(row) for row in read_lines(path)])
