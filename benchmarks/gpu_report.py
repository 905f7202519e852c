"""Checks and times every GPU path of this machine, with random weights and no download of a model.

Each part runs in a process of its own, so that one failure does not stop the rest. The most important come first, and
those that do not end within the time limit are reported as failed. Without a GPU it runs a small form on the CPU.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from contest import Contest, Shape, token_counter
from memory import run_watched
from random_model import padded_tasks, save_random_model

from repairgym.jobs.resources.machine import this_machine

HERE = Path(__file__).resolve().parent
Part = Callable[[float], object]
"""It is given the seconds that it may take, and returns its figures."""


@dataclass(frozen=True)
class Form:
    size: str
    usual: Shape
    other_shapes: tuple[Shape, ...]
    """Short prompts, long prompts and long replies."""
    arms: tuple[str, ...]
    """Of the learner, beside that with every fast path. They run on the other shapes."""
    step_arms: tuple[str, ...]
    """Those that run on the usual shape."""
    parity_tests: tuple[str, ...]
    trl_settings: tuple[dict, ...]
    """TRL is credited with the fastest that runs."""


ON_BOTH = ("lora", "lora-in-reference", "checkpointing", "mlp-tiles")
ON_GPU = Form(
    "1.5b",
    Shape(16, 2048, 8, 256),
    (Shape(4, 256, 8, 256), Shape(1, 8192, 8, 256), Shape(1, 512, 4, 4096)),
    ("no-flash-attention", "no-fused-kernels", "plain"),
    ("no-flash-attention-3", "no-fused-head", *ON_BOTH, "offloaded-activations"),
    ("-m", "gpu", "-k", "qwen3 or (bfloat16 and 2)"),
    ({"micro_batch": 4, "liger": True}, {"micro_batch": 2, "liger": False}),
)
ON_CPU = Form(
    "tiny",
    Shape(2, 256, 4, 8),
    (Shape(2, 16, 4, 8), Shape(1, 512, 2, 8), Shape(1, 16, 2, 128)),
    ("plain",),
    ("fused-head", *ON_BOTH),
    ("-k", "qwen3 and grpo"),
    ({"micro_batch": 4},),
)
# These run the recipe `gpu-check`, whose sampler and learner must agree after the learner has moved far.
_ONE_EACH = "rollout={backend: vllm, workers: 2, gpus: 0.3}"
ON_TWO_GPUS = {
    "nccl": ["rollout.backend=vllm"],
    "zero_3": [_ONE_EACH, "learner={ranks: 2, gpus: 0.7, zero_stage: 3}"],
    "sequence_parallelism": [_ONE_EACH, "learner={ranks: 2, gpus: 0.7, sequence_parallel: 2}"],
    "tensor_parallelism": ["rollout={backend: vllm, gpus: 2, gpu_memory_share: 0.3}", "learner.gpus=0"],
}


def run(command: list, folder: Path, seconds: float) -> list[dict]:
    """The lines of JSON that the command prints."""
    with tempfile.TemporaryFile("w+") as output:
        try:
            run_watched([sys.executable, *command], seconds, cwd=folder, stdout=output)
        finally:
            output.seek(0)
            sys.stderr.write(text := output.read())
    return [json.loads(line) for line in text.splitlines() if line.startswith('{"')]


def parts(form: Form, num_gpus: int, folder: Path) -> Iterator[tuple[str, Part]]:
    model = save_random_model(form.size, folder / "model")
    tasks = padded_tasks(3 * form.usual.prompts + 1, form.usual.prompt_tokens, token_counter(model))
    contest = Contest(model, tasks, 2, folder)

    def learner(shapes: tuple[Shape, ...], arms: tuple[str, ...]) -> Part:
        options = [part for shape in shapes for part in ("--shape", *astuple(shape))]
        options += ["--arms", *arms, "--steps", "1", "--learner", '{"micro_batch_tokens": 8192}']
        return partial(run, [HERE / "learner.py", "--model", model, *options], folder)

    def ours(*overrides: str) -> Part:
        settings = ["rollout.backend=vllm", f"gpus={1 if num_gpus else 'null'}", *overrides]
        return partial(contest.ours, "grpo", form.usual, settings, sys.executable)

    first, *others = [
        partial(contest.trl, "grpo", form.usual, settings | {"vllm": True}, sys.executable)
        for settings in form.trl_settings
    ]
    parity = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/actors/test_parity.py", *form.parity_tests]
    yield "learner", learner((form.usual,), ("shared",))
    yield "step_awake", ours("rollout.sleep=false")
    yield "trl", first
    yield "parity", partial(run, parity, HERE.parent)
    yield "step_sleeping", ours("rollout.sleep=true")
    yield "fast_paths", learner(form.other_shapes, ("shared", *form.arms))
    yield "more_paths", learner((form.usual,), ("shared", *form.step_arms))
    yield "step_sleeping_level_1", ours("rollout.sleep=true", "rollout.sleep_level=1")
    yield "step_drafts", ours("rollout.sleep=false", "rollout.draft_tokens=4")
    for name, overrides in ON_TWO_GPUS.items() if num_gpus > 1 else ():
        yield name, partial(run, ["-m", "repairgym.jobs.cli.main", "doctor", "--gpu", *overrides], folder)
    for number, part in enumerate(others, 2):
        yield f"trl_{number}", part


def summarise(device: str, results: dict, failed: list[str]) -> dict:
    """A figure is None if a part that it needs has failed."""

    def fastest(prefix: str) -> float | None:
        return min((result["seconds"] for name, result in results.items() if name.startswith(prefix)), default=None)

    ours, theirs, rows = fastest("step_"), fastest("trl"), results.get("learner")
    return {
        "device": device,
        "share_of_peak": fmean(row["share_of_peak"] for row in rows) if rows else None,
        "trl_speedup": round(theirs / ours, 2) if ours and theirs else None,
        "failed": failed,
    }


def main(time_limit: float, chosen: list[str], folder: Path) -> int:
    deadline, machine = time.monotonic() + time_limit, this_machine()
    num_gpus, results, failed = machine.num_gpus if machine.gpu else 0, {}, []
    available = dict(parts(ON_GPU if num_gpus else ON_CPU, num_gpus, folder))
    if unknown := set(chosen) - set(available):
        sys.exit(f"this machine has no part {min(unknown)}; it has {', '.join(available)}")
    for name in chosen or available:
        part, began = available[name], time.monotonic()
        try:
            if began > deadline:
                raise TimeoutError("no time was left for it; raise --time-limit")
            results[name] = part(min(deadline - began, time_limit / 3))
            outcome = {"result": results[name] or "passed"}
        except Exception as error:
            failed.append(name)
            outcome = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps({"part": name, "took": round(time.monotonic() - began), **outcome}), flush=True)
    print(json.dumps(summarise(machine.gpu.name if machine.gpu else "cpu", results, failed)))
    return int(bool(failed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="those to run; by default all")
    parser.add_argument("--time-limit", type=float, default=1200, help="in seconds; one part may take a third of it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="repairgym-report-") as scratch:
        sys.exit(main(options.time_limit, options.parts, Path(scratch)))
