"""Times `repairgym train` from the command to its first step, in several checkouts in turn.

Each checkout starts a new run, is stopped by SIGTERM after that step, and resumes. The model is tiny, so nearly all the
time is start-up. Processor time covers every process of the run. An untimed first round fills the bytecode caches.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from projects import processor_seconds

RECIPE = {
    "scratch": {"width": 64, "layers": 2, "heads": 2},
    "tasks": {"train": "builtin:micro:40", "held_out": 8},
    "env": {"reply_format": "whole", "max_prompt_tokens": 128, "max_reply_tokens": 16},
    "base": {"formats": ["whole"]},
    "rollout": {"backend": "transformers"},
    "stages": [{"kind": "ppo", "steps": 10_000, "batch_tasks": 2, "group_size": 2}],
}
DEADLINE_SECONDS = 600


@dataclass(frozen=True)
class Timing:
    """The seconds of one command."""

    first_step: float
    processor: float
    stop: float


def last_step(run: Path) -> int:
    with contextlib.suppress(OSError, ValueError, IndexError):
        return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    return 0


def time_first_step(imports: Path, recipe: Path, run: Path, overrides: list[str]) -> Timing:
    """Runs `train` until it logs a step that the run did not have, and then stops it."""
    command = [sys.executable, "-m", "repairgym.jobs.cli.main", "train", recipe, f"run_dir={run}", *overrides]
    variables = os.environ | {"PYTHONPATH": str(imports), "REPAIRGYM_CACHE": str(imports / "cache")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    log, steps_before = recipe.with_name("log"), last_step(run)
    began, used = time.monotonic(), processor_seconds()
    with log.open("w") as output, subprocess.Popen(command, env=variables, stdout=output, stderr=output) as process:
        try:
            while last_step(run) <= steps_before:
                if process.poll() is not None or time.monotonic() - began > DEADLINE_SECONDS:
                    sys.exit(f"The run took no step:\n{log.read_text()}")
                time.sleep(0.05)
            stepped, processor = time.monotonic(), processor_seconds() - used
        finally:
            process.terminate()
    return Timing(stepped - began, processor, time.monotonic() - stepped)


def main(checkouts: list[Path], rounds: int, overrides: list[str]) -> None:
    for checkout in checkouts:
        if not (checkout / "__init__.py").is_file():  # Python would take the installed package in its place.
            sys.exit(f"{checkout} is not the root of a checkout of RepairGym")
    timings: dict[tuple[str, Path], list[Timing]] = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="repairgym-startup-") as name:
        folder = Path(name)
        (recipe := folder / "recipe.yaml").write_text(json.dumps(RECIPE))
        for number, checkout in enumerate(checkouts):
            (folder / str(number)).mkdir()
            (folder / str(number) / "repairgym").symlink_to(checkout.resolve(strict=True))
            time_first_step(folder / str(number), recipe, folder / str(number) / "untimed", overrides)
        for round_number in range(rounds):
            for number, checkout in enumerate(checkouts):
                run = folder / str(number) / f"run-{round_number}"
                saved = ["scratch=null", f"model={run / 'stages/base/model'}"]
                cases = {
                    "New run, `scratch`": (run, overrides),
                    "Resumed run": (run, overrides),
                    "New run, saved `model`": (run.with_suffix(".saved"), [*saved, *overrides]),
                }
                for case, arguments in cases.items():
                    timings[case, checkout].append(time_first_step(run.parent, recipe, *arguments))
                    print(case, checkout, timings[case, checkout][-1], file=sys.stderr)

    print("| Case | Checkout | To the first step, s | Of the first checkout's | Processor time, s | To stop, s |")
    print("|---|---|---|---|---|---|")
    for (case, checkout), own in sorted(timings.items(), key=lambda item: item[0][0]):
        wall, first = (median(each.first_step for each in rows) for rows in (own, timings[case, checkouts[0]]))
        processor, stop = median(each.processor for each in own), median(each.stop for each in own)
        print(f"| {case} | {checkout} | {wall:.1f} | {wall / first:.2f} | {processor:.1f} | {stop:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, nargs="*", default=[Path(__file__).parents[1]], help="the oldest first")
    parser.add_argument("--rounds", type=int, default=3, help="the table gives the medians")
    parser.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE", help="a setting")
    main(**vars(parser.parse_args()))
