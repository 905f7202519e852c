"""Asks for repairs of the suspect code, round after round, until one passes the tests."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from repairgym.envs import hinted, sample_seeds
from repairgym.jobs.console import say
from repairgym.jobs.fixing.models import Model, ModelsConfig, failure_hint, rank
from repairgym.jobs.fixing.project import Texts
from repairgym.jobs.fixing.scope import keeps_checks, parse_python
from repairgym.jobs.fixing.source import Source
from repairgym.jobs.fixing.suspects import find_suspects
from repairgym.jobs.fixing.trials import CommandRunner, Trial
from repairgym.jobs.fixing.views import View, excerpt_of, overview_of
from repairgym.rewards import Attempt
from repairgym.rewards.spans.effects import MAX_EXACT_SPANS, subsets_to_run
from repairgym.tasks import Patch, PatchError, Task, find_spans, undo_spans, write_diff

_MAX_QUOTED_DIFF = 800


@dataclass
class Search:
    """One search for a repair. It remembers each change that it has tested, so that none is tested twice."""

    config: ModelsConfig
    repairer: Model
    feedback_model: Model | None
    runner: CommandRunner
    original: Trial
    trials: dict[frozenset[tuple[str, str]], Trial] = field(default_factory=dict)

    def repairs(self) -> Iterator[Texts]:
        """Yields repairs that pass. A round builds on the best change of the one before, if that fixed some tests."""
        base, last_failed = self.original, None
        for number in range(1, self.config.rounds + 1):
            known = len(self.trials)
            for view in self._views(base, number, last_failed):
                for trial in self._try(view, base, number, last_failed):
                    if trial.fixes(self.original):
                        yield trial.changed
            new = list(self.trials.values())[known:]
            better = [trial for trial in new if trial.failing and trial.improves(base)]
            last_failed = new[0] if new and not better else None
            base = max(better, key=lambda trial: trial.num_passed, default=self.original)
            if better:
                say(f"Round {number} made progress: {base.summary}")

    def _views(self, base: Trial, number: int, last_failed: Trial | None) -> list[View]:
        """A model trained here sees single functions first, and any other sees them together first."""
        suspects, texts = find_suspects(self.runner.project, base), self.runner.project.texts(base.changed)
        excerpts = [excerpt_of(suspect, texts) for suspect in suspects]
        if self.repairer.was_trained_here and len(suspects) == 1:
            return excerpts
        hint, whole = self._test_output(base, last_failed), self.repairer.env.reply_format == "whole"
        overview = overview_of(suspects, texts, lambda task: self.repairer.fits(hinted(task, hint)), whole=whole)
        if overview.task.shown == excerpts[0].task.shown:
            return excerpts
        return [*excerpts, overview] if self.repairer.was_trained_here else [overview, *excerpts]

    def _try(self, view: View, base: Trial, number: int, last_failed: Trial | None) -> Iterator[Trial]:
        task = hinted(view.task, self._feedback(view, base, number, last_failed))
        if not self.repairer.fits(task):
            say(f"Round {number}, {view.title}: the prompt is longer than --max-prompt-tokens")
            return
        say(f"Round {number}: {view.title}")
        said = set()
        for attempt in self._attempts(task, number):
            try:
                changed = checked(self.runner.project.sources, base.changed | view.changes(attempt.reply.patch))
            except (PatchError, UnicodeError) as error:
                reason = "it was cut off by --max-reply-tokens" if attempt.was_cut_off else str(error)
                if reason not in said:
                    said.add(reason)
                    say(f"  a reply cannot be used: {reason}")
                continue
            if (key := frozenset(changed.items())) not in self.trials:
                self.trials[key] = trial = self.runner.trace_after(changed, base)
                say(f"  repair {len(self.trials)}: {'passes' if trial.fixes(self.original) else trial.summary}")
                yield trial

    def _attempts(self, task: Task, number: int) -> Iterator[Attempt]:
        """Yields the greedy reply and then samples. Unless they are ranked, sampling waits until it has failed."""
        seeds = sample_seeds(str(self.config.seed), 0, number, task, self.config.samples + 1)
        batches = [(0.0, seeds[:1]), (self.config.temperature, seeds[1:])]
        attempts = (attempt for batch in batches for attempt in self.repairer.repair(task, *batch))
        return attempts if self.config.reward_model is None else iter(rank(self.config.reward_model, list(attempts)))

    def _feedback(self, view: View, base: Trial, number: int, last_failed: Trial | None) -> str | None:
        if self.feedback_model is not None:
            return self.feedback_model.write_feedback(view.task, base.failure)
        is_as_trained = self.config.feedback is None and self.repairer.was_trained_here and number == 1
        return None if is_as_trained or self.config.feedback == "none" else self._test_output(base, last_failed)

    def _test_output(self, base: Trial, last_failed: Trial | None) -> str:
        if last_failed is None or self.repairer.was_trained_here:
            return failure_hint(base.failure)
        diff = write_diff(self.runner.project.texts({}), last_failed.changed, context=0)[:_MAX_QUOTED_DIFF]
        return f"{failure_hint(base.failure)}\n\nThis change was tried:\n{diff}\nWith it:\n{last_failed.failure}"


def checked(sources: Mapping[str, Source], texts: Texts) -> Texts:
    """Returns the texts that differ. Raises PatchError or UnicodeError if they are not worth a run of the tests."""
    changed = {path: text for path, text in texts.items() if text != sources[path].text}
    for path, text in changed.items():
        sources[path].encode(text)
        if problem := broken_rule(path, sources[path], text):
            raise PatchError(problem)
    if not changed:
        raise PatchError("it changes no source file")
    return changed


def broken_rule(path: str, source: Source, text: str) -> str | None:
    """Why a source may not get this text, if it may not."""
    if source.language == "python" and not parse_python(text) and parse_python(source.text):
        return f"it breaks the syntax of {path}"
    return None if keeps_checks(source, text) else f"it changes an assertion or a test in {path}"


def trim(sources: Mapping[str, str], repair: Texts, passes: Callable[[Texts], bool]) -> Texts:
    """Keeps the fewest spans of a repair that pass, at least one. With many spans, it stops when none can go."""
    patch = Patch.from_files(repair)
    spans = find_spans(patch, sources)
    everything = kept = frozenset(range(len(spans)))

    def only(numbers: frozenset[int]) -> Texts:
        texts = undo_spans(patch, sources, spans, everything - numbers).apply(sources)
        return {path: text or "" for path, text in texts.items() if text != sources[path]}

    while len(kept) > 1:
        numbers = sorted(kept)
        subsets = (frozenset(numbers[n] for n in subset) for subset in subsets_to_run(len(numbers)) if subset)
        smaller = next((subset for subset in subsets if passes(only(subset))), None)
        if smaller is None or len(kept) <= MAX_EXACT_SPANS:
            return only(smaller or kept)
        kept = smaller
    return only(kept)
