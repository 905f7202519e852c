"""Asks for repairs of the suspect code, round after round, until one passes the tests."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from repairgym.common.schema import Record
from repairgym.envs.episodes import sample_seeds
from repairgym.envs.feedback import hinted
from repairgym.jobs.console import say
from repairgym.jobs.fixing.models import Model, ModelsConfig, quoted, rank
from repairgym.jobs.fixing.project import Texts
from repairgym.jobs.fixing.scope import keeps_checks, parse_python
from repairgym.jobs.fixing.suspects import find_suspects
from repairgym.jobs.fixing.trials import Tester, Trial
from repairgym.jobs.fixing.views import View, excerpt_of, overview_of
from repairgym.rewards.attempt import Attempt
from repairgym.tasks.diffs import write_diff
from repairgym.tasks.patch import PatchError
from repairgym.tasks.task import Task

_MAX_QUOTED_DIFF = 800


class SearchConfig(Record):
    rounds: int
    samples: int
    temperature: float
    seed: int


@dataclass
class Search:
    config: SearchConfig
    models: ModelsConfig
    repairer: Model
    adviser: Model | None
    tester: Tester
    original: Trial
    trials: dict[frozenset[tuple[str, str]], Trial] = field(default_factory=dict)

    def repairs(self) -> Iterator[Texts]:
        """Those that pass. A round goes on from the best of the one before, if that mended some tests."""
        draft, missed = self.original, None
        for number in range(1, self.config.rounds + 1):
            known = len(self.trials)
            for view in self._views(draft, number, missed):
                for trial in self._try(view, draft, number, missed):
                    if trial.mends(self.original):
                        yield trial.changed
            new = list(self.trials.values())[known:]
            better = [trial for trial in new if trial.failing and trial.improves(draft)]
            missed = new[0] if new and not better else None
            draft = max(better, key=lambda trial: trial.num_passed, default=self.original)
            if better:
                say(f"Round {number} made progress: {draft.summary}")

    def _views(self, draft: Trial, number: int, missed: Trial | None) -> list[View]:
        """A model trained here sees single functions first, and any other sees them together first."""
        suspects, texts = find_suspects(self.tester.project, draft), self.tester.project.texts(draft.changed)
        excerpts = [excerpt_of(suspect, texts) for suspect in suspects]
        if self.repairer.was_trained_here and len(suspects) == 1:
            return [*excerpts]
        fits = partial(self._fits, hint=self._test_output(draft, missed))
        overview = overview_of(suspects, texts, fits, whole=self.repairer.env.reply_format == "whole")
        if overview.task.shown == excerpts[0].task.shown:
            return [*excerpts]
        return [*excerpts, overview] if self.repairer.was_trained_here else [overview, *excerpts]

    def _fits(self, task: Task, hint: str) -> bool:
        return self.repairer.fits(hinted(task, hint))

    def _try(self, view: View, draft: Trial, number: int, missed: Trial | None) -> Iterator[Trial]:
        task = hinted(view.task, self._feedback(view, draft, number, missed))
        if not self.repairer.fits(task):
            say(f"Round {number}, {view}: the prompt is longer than --max-prompt-tokens")
            return
        say(f"Round {number}: {view}")
        for attempt in self._attempts(task, number):
            try:
                changed = self._checked(draft.changed | view.changes(attempt.reply.patch))
            except (PatchError, UnicodeError):
                continue
            if (key := frozenset(changed.items())) not in self.trials:
                self.trials[key] = trial = self.tester.trace(changed)
                say(f"  repair {len(self.trials)}: {'passes' if trial.mends(self.original) else trial.summary}")
                yield trial

    def _attempts(self, task: Task, number: int) -> Iterator[Attempt]:
        """Unless they are to be ranked, nothing is sampled before the greedy reply has failed."""
        seeds = sample_seeds(str(self.config.seed), 0, number, task, self.config.samples + 1)
        batches = [(0.0, seeds[:1]), (self.config.temperature, seeds[1:])]
        attempts = (attempt for batch in batches for attempt in self.repairer.repair(task, *batch))
        return attempts if self.models.reward_model is None else iter(rank(self.models.reward_model, list(attempts)))

    def _checked(self, texts: Texts) -> Texts:
        """Raises PatchError or UnicodeError for a change that is not worth a run of the tests."""
        sources = self.tester.project.sources
        changed = {path: text for path, text in texts.items() if text != sources[path].text}
        for path, text in changed.items():
            source = sources[path]
            source.encode(text)
            breaks_syntax = source.language == "python" and not parse_python(text) and parse_python(source.text)
            if breaks_syntax or not keeps_checks(source, text):
                raise PatchError(f"it breaks {path}, or a test in it")
        if not changed:
            raise PatchError("it changes nothing")
        return changed

    def _feedback(self, view: View, draft: Trial, number: int, missed: Trial | None) -> str | None:
        if self.adviser is not None:
            return self.adviser.advise(view.task, draft.failure)
        is_as_trained = self.models.feedback is None and self.repairer.was_trained_here and number == 1
        return None if is_as_trained or self.models.feedback == "none" else self._test_output(draft, missed)

    def _test_output(self, draft: Trial, missed: Trial | None) -> str:
        if missed is None or self.repairer.was_trained_here:
            return quoted(draft.failure)
        diff = write_diff(self.tester.project.texts({}), missed.changed, context=0)[:_MAX_QUOTED_DIFF]
        return f"{quoted(draft.failure)}\n\nThis change was tried:\n{diff}\nWith it:\n{missed.failure}"
