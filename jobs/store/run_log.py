"""Writes metrics and samples: to the run folder, TensorBoard and Weights & Biases."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from repairgym.actors import GroupSummary, SampleReport
from repairgym.cluster import metrics as gauges
from repairgym.common import FORMAT_VERSION, InputError, as_input_error, is_remote, write_whole
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.store.results import verdict_row
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.rewards import TaskExamples

_SHOWN = ("loss", "pass_rate", "reward", "kl")
_EXPORTED = ("step", "loss", "pass_rate", "void", "reward", "kl", "logprob_gap", "step_seconds", "samples_per_second")


class RunLog:
    """The log of one run, across its stages."""

    def __init__(self, folder: RunFolder, recipe: Recipe) -> None:
        self._folder, self._config, self.groups_per_step = folder, recipe.logging, recipe.logging.groups_per_step
        self.latest: tuple[str, dict[str, float]] = ("", {})
        """The stage and all the metrics of the latest step."""
        self._board: Any = None
        self._wandb = _start_wandb(folder, recipe) if recipe.logging.wandb_project else None

    def export(self, run: str) -> None:
        """Sends the latest step's figures to Ray's metrics."""
        stage, figures = self.latest
        for name in figures.keys() & _EXPORTED:
            gauges.gauge(name, figures[name], run=run, stage=stage)

    def begin(self, stage: str, step: int) -> None:
        """Starts a stage's log, and discards what it had logged after the step that it starts from."""
        for path in (self._folder.metrics, self._folder.samples, self._folder.audit):
            if path.exists():
                write_whole(path, _lines_until(path, stage, step))
        if self._config.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            if self._board is not None:
                self._board.close()
            events = self._folder.path / "tensorboard" / stage
            if step == 0:
                self._folder.remove(events)
            self._board = SummaryWriter(str(events), purge_step=step + 1, flush_secs=10)

    def step(
        self,
        stage: str,
        step: int,
        metrics: dict[str, float],
        summaries: Sequence[GroupSummary] = (),
        samples: Sequence[tuple[str, SampleReport]] = (),
    ) -> str:
        """Logs a step, with some of its `samples` and their tasks. Returns the main figures, for the progress bar."""
        metrics = {**_means(summaries), **metrics}
        num_samples = sum(len(summary.figures) for summary in summaries)
        if num_samples:
            metrics["samples_per_second"] = num_samples / metrics["step_seconds"]
        self.latest = (stage, {"step": step, **metrics})
        _append(self._folder.metrics, stage, step, [metrics])
        _append(self._folder.samples, stage, step, [_sample_row(*sample) for sample in samples])
        if self._board is not None:
            for name, value in metrics.items():
                self._board.add_scalar(name, value, step)
        if self._wandb is not None:
            self._wandb.log({f"{stage}/{name}": value for name, value in {"step": step, **metrics}.items()})
        return "  ".join(f"{name} {metrics[name]:.3f}" for name in _SHOWN if name in metrics)

    def dropped(self, stage: str, step: int, task_id: str, cause: str) -> None:
        _append(self._folder.samples, stage, step, [{"task_id": task_id, "dropped": cause}])

    def audited(self, stage: str, step: int, examples: Sequence[TaskExamples]) -> None:
        if examples:
            _append(self._folder.audit, stage, step, [each.model_dump() for each in examples])

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        if self._wandb is not None:
            self._wandb.finish()


def _sample_row(task_id: str, sample: SampleReport) -> dict[str, Any]:
    stored = {"verdict": verdict_row(sample.verdict), "credits": [vars(credit) for credit in sample.credits] or None}
    return {name: value for name, value in {"task_id": task_id, **vars(sample), **stored}.items() if value is not None}


def _means(summaries: Sequence[GroupSummary]) -> dict[str, float]:
    columns = defaultdict(list)
    for summary in summaries:
        for figures in summary.figures:
            for name, value in figures.items():
                columns[name].append(value)
    executed = {"executed": len(columns["pass_rate"])} if "pass_rate" in columns else {}
    return {name: fmean(values) for name, values in columns.items()} | executed


def _append(path: Path, stage: str, step: int, rows: Sequence[dict[str, Any]]) -> None:
    with path.open("a") as file:
        file.writelines(json.dumps({"version": FORMAT_VERSION, "stage": stage, "step": step, **r}) + "\n" for r in rows)


def _lines_until(path: Path, stage: str, step: int) -> Iterator[str]:
    with path.open() as file:
        for line in file:
            if not line.endswith("\n"):  # A killed run may have left half a line.
                break
            row = json.loads(line)
            if row["stage"] != stage or row["step"] <= step:
                yield line


def _start_wandb(folder: RunFolder, recipe: Recipe) -> Any:
    try:
        import wandb
    except ImportError:
        raise InputError("logging.wandb_project needs the `wandb` extra: pip install '.[wandb]'") from None
    # A folder that was deleted and made again holds a new run.
    identity = folder.location if is_remote(folder.location) else f"{folder.path}/{folder.path.stat().st_ino}"
    with as_input_error("cannot log to Weights & Biases", wandb.Error):
        run = wandb.init(
            project=recipe.logging.wandb_project,
            name=Path(folder.location).name,
            id=hashlib.sha256(identity.encode()).hexdigest()[:16],
            resume="allow",
            dir=folder.path,
            config=recipe.model_dump(mode="json"),
        )
    for stage in recipe.named_stages:
        run.define_metric(f"{stage}/*", step_metric=f"{stage}/step")
    return run
