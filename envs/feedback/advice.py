"""A feedback model: how it advises an agent that has seen its tests fail, and the groups on which it is trained."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, replace
from typing import Any

from repairgym.envs.env import Draft, Env
from repairgym.envs.episodes import Episode, EpisodeRequest, play
from repairgym.envs.feedback.editor import Editing, Editor, EditRequest
from repairgym.envs.policy import Policy
from repairgym.envs.prompts.context import retrieve
from repairgym.envs.scheduler import gather, in_thread
from repairgym.rewards import Attempt
from repairgym.tasks import Task, read_diff
from repairgym.tasks.patches.patch import is_text

_Follow = Callable[[str], Coroutine[Any, Any, tuple[Attempt, ...]]]
"""Takes feedback, and gives the edits that follow from it."""


@dataclass(frozen=True)
class FeedbackModel:
    """A policy that writes feedback. As an `Adviser`, it writes greedily on each draft."""

    policy: Policy
    env: Env

    async def __call__(self, draft: Draft) -> str | None:
        task = await in_thread(lambda: self.view(draft))
        return None if task is None else (await play(self.env, EpisodeRequest(task), self.policy)).attempt.text

    def view(self, draft: Draft) -> Task | None:
        """The task with its code as the agent has left it, or None if no prompt for that fits.

        If the code is too long, the failure and the diff choose the passages to show. They are not shown themselves.
        """
        files = {**draft.task.files, **read_diff(draft.diff).apply(draft.sources)}
        kept = {path: text for path, text in files.items() if text is not None and is_text(path + text)}
        task = draft.task.model_copy(
            update={"files": kept, "context": None, "reference": None, "reference_patch": None}
        )
        if task.repository is not None or not self._fits(task):
            tree = {path: text for path, text in draft.sources.items() if path not in files}
            task = retrieve(task, tree, "bm25", f"{task.description}\n{draft.failure}\n{draft.diff}").fill(self._fits)
        return task if self._fits(task) else None

    def _fits(self, task: Task) -> bool:
        return self.env.fits(task, self.policy.count_tokens)


async def play_feedback(
    requests: Sequence[EpisodeRequest], model: FeedbackModel, env: Env, editor: Policy, editing: Editing
) -> tuple[Episode, ...]:
    """Samples a group of feedback on one task, and gives each attempt the `edits` that the editor then makes in `env`.

    The edits of a group share one seed, so that its scores depend on the feedback and less on luck.
    """
    start = EpisodeRequest(requests[0].task, requests[0].seed, editing.temperature, editing.top_p)

    async def edit(feedback: str) -> tuple[Attempt, ...]:
        return await Editor(editor, env.config).follow(EditRequest(start.task, feedback, start.seed), editing)

    shown, follow = await _work_alone(start, model, env, editor, editing) if env.config.agent else (start.task, edit)
    episodes = await gather(play(model.env, replace(each, task=shown), model.policy) for each in requests)
    texts = dict.fromkeys(episode.attempt.text for episode in episodes)
    edits = dict(zip(texts, await gather(map(follow, texts)), strict=True))
    attempts = (replace(each.attempt, task=start.task, edits=edits[each.attempt.text]) for each in episodes)
    return tuple(replace(episode, attempt=attempt) for episode, attempt in zip(episodes, attempts, strict=True))


async def _work_alone(
    start: EpisodeRequest, model: FeedbackModel, env: Env, agent: Policy, editing: Editing
) -> tuple[Task, _Follow]:
    """Lets the agent work without feedback. Returns the task to give feedback on, and how the agent then goes on.

    That task is its first draft that failed the tests. If there is none, it is the original, and the agent never hears.
    """
    drafts: list[Draft] = []

    async def listen(draft: Draft) -> None:
        drafts.append(draft)

    alone = await play(env, start, agent, listen, on_restart=drafts.clear)
    shown = await in_thread(lambda: model.view(drafts[0])) if drafts else None

    async def go_on(feedback: str) -> tuple[Attempt, ...]:
        if shown is None:
            return (alone.attempt,) * editing.edits
        opening = alone.turns[: drafts[0].num_turns]

        async def speak_once(draft: Draft) -> str | None:
            return feedback if draft.num_turns == len(opening) else None

        branches = (replace(start, seed=start.seed + number, opening=opening) for number in range(editing.edits))
        return tuple(each.attempt for each in await gather(play(env, own, agent, speak_once) for own in branches))

    return shown or start.task, go_on
