"""An agent's demonstrations: taking them from trajectories, and playing replies in a real session."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from repairgym.actors import Demonstration
from repairgym.actors.episodes.worker import EpisodeWorker
from repairgym.actors.executor.actor import affinity
from repairgym.cluster.pools.calls import Call, fetch
from repairgym.common import InputError
from repairgym.common.schema import suggest
from repairgym.envs import AgentEnv
from repairgym.jobs.console import say
from repairgym.jobs.evaluation.grade import describe
from repairgym.jobs.store import JsonlCache, digest
from repairgym.jobs.training.stages.runner import StageRunner
from repairgym.jobs.trajectories.reading import read_trajectories
from repairgym.jobs.trajectories.replies import NoSuchTool, replies_of
from repairgym.jobs.trajectories.selection import Tally
from repairgym.tasks import Task

Offered = Sequence[tuple[Task, list[str] | None]]
"""Tasks, each with replies to play. None stands for the reference's script."""


def offer_trajectories(runner: StageRunner[Any], path: Path) -> tuple[Offered, Tally]:
    """Reads trajectories as replies of the recipe's agent, and tallies those that it cannot learn from."""
    agent, trainable = runner.recipe.env.agent, {task.id: task for task in runner.data.trainable}
    assert agent is not None
    offered, tally, thinking = list[tuple[Task, list[str] | None]](), Tally(), _thinking_tag(runner)
    has_unknown_tool = False
    for found in read_trajectories(path):
        if found.task_id not in runner.data.by_id:
            hint = suggest(found.task_id, list(runner.data.by_id))
            raise InputError(f"{found.place}: there is no task {found.task_id!r}; {hint}")
        try:
            replies = replies_of(found.trajectory, agent, thinking)
        except NoSuchTool as error:
            tally.left_out[str(error)].append(found.task_id)
            has_unknown_tool = True
            continue
        if found.task_id not in trainable:
            tally.left_out["its task is held out or too long"].append(found.task_id)
        elif not replies:
            tally.left_out["the agent called no tool"].append(found.task_id)
        else:
            offered.append((trainable[found.task_id], replies))
    if has_unknown_tool and not offered:
        raise InputError("\n".join([f"{runner.name}: no trajectory of {path} can be played", *tally.reasons()]))
    return offered, tally


def _thinking_tag(runner: StageRunner[Any]) -> str | None:
    """The tag that opens the policy's thinking, if its template writes that or the recipe turns thinking on."""
    env = runner.recipe.env
    if env.chat and runner.data.chat.template.opened_thinking:
        return runner.data.chat.template.opened_thinking
    return "<think>" if env.chat_template_kwargs.get("enable_thinking") else None


def rehearse(runner: StageRunner[Any], title: str, offered: Offered) -> tuple[list[Demonstration], Counter[str]]:
    """Plays what is offered. Returns the demonstrations that passed and fit the limits, and a count of each status."""
    pool, env, chat = runner.workers.episodes, runner.data.env, runner.data.chat
    assert isinstance(env, AgentEnv)

    def play(new: list[tuple[Task, list[str] | None]]) -> Iterator[tuple[int, Any]]:
        calls = [pool.submit(Call(EpisodeWorker.rehearse, task, env, own), affinity(task)) for task, own in new]
        return enumerate(fetch(call.result()) for call in calls)

    cache, kept, counts = JsonlCache(runner.folder.stage_folder(runner.name) / "rehearsals.jsonl"), [], Counter[str]()
    results = cache.resolve(title, [(digest(task.id, own), (task, own)) for task, own in offered], play)
    for (task, _), (status, transcript) in zip(offered, results, strict=True):
        shown = Demonstration(task, "", transcript=transcript)
        turns = shown.turns(env, chat) if status == "passed" else []
        lengths = [len(ids) for turn in turns for ids in (turn.observation_ids, turn.action_ids)]
        fits = env.config.allows(sum(lengths[:-1])) and max(lengths[1::2], default=0) <= env.config.max_reply_tokens
        counts[status if fits else "too_long"] += 1
        kept += [shown] if turns and fits else []
    say(f"{title}: {describe(counts)}")
    return kept, counts
