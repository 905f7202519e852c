"""Our sessions beside mini-swe-agent's Docker environment, and the learner's cost for an episode of many turns.

Both sides open an environment on one small task, run `echo` in bash, and close it. The medians are compared. Our
containers are reused, so opening is timed both with one that an earlier session left (`open`) and with a new one.
"""

import argparse
import json
import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median

import numpy as np
import psutil
from soak import containers, sandboxed

from repairgym.sandbox import LocalGrader, SandboxConfig
from repairgym.tasks.suites.projects import project_tasks

[TASK] = project_tasks(1)


def timed(work: Callable[[], object]) -> tuple[float, object]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def measure(start: Callable, run: Callable, end: Callable, count: int) -> dict[str, float]:
    opens, commands = [], []
    for _ in range(count):
        seconds, opened = timed(start)
        opens.append(seconds)
        for _ in range(10):
            seconds, output = timed(lambda opened=opened: run(opened))
            assert output == "hello\n", output
            commands.append(seconds)
        end(opened)
    return {"open_ms": 1000 * median(opens), "command_ms": 1000 * median(commands)}


def ours(config: SandboxConfig, count: int) -> dict[str, float]:
    with LocalGrader(config) as sandbox:
        held = []
        steps = (lambda: sandbox.open_session(TASK), lambda session: session.run("echo hello").output)
        cold = measure(*steps, held.append, count)
        for session in held:
            session.close()
        return measure(*steps, lambda session: session.close(), count) | {"cold_open_ms": cold["open_ms"]}


def theirs(image: str, count: int) -> dict[str, float]:
    os.environ["MSWEA_SILENT_STARTUP"] = "1"
    from minisweagent.environments.docker import DockerEnvironment

    logging.getLogger("minisweagent").setLevel(logging.WARNING)

    def remove(env: DockerEnvironment) -> None:
        """Its own `cleanup` goes on in the background, and would slow the next measurement."""
        subprocess.run(["docker", "rm", "--force", env.container_id], check=True, capture_output=True)
        env.container_id = None

    def start() -> DockerEnvironment:
        return DockerEnvironment(image=image, run_args=["--rm", "--network=none"])

    return measure(start, lambda env: env.execute({"command": "echo hello"})["output"], remove, count)


def idle_gigabytes(config: SandboxConfig, count: int) -> float:
    """How far the machine's available memory falls, which includes the kernel's share and Docker's."""
    with LocalGrader(config) as sandbox:
        before = psutil.virtual_memory().available
        for session in [sandbox.open_session(TASK) for _ in range(count)]:
            session.run("true")
        return (before - psutil.virtual_memory().available) / 1e9


def leftovers(config: SandboxConfig, count: int) -> dict[str, int]:
    """Opens and closes many sessions, each of which leaves files and a process. It counts what is there afterwards."""

    def held() -> dict[str, set]:
        return {
            "processes": set(sandboxed()),
            "containers": containers(config.image),
            "descriptors": set(os.listdir("/proc/self/fd")),
            "mounts": {each.mountpoint for each in psutil.disk_partitions(all=True)},
            "files": set(os.listdir(tempfile.gettempdir())),
        }

    before, listings = held(), []
    with LocalGrader(config) as sandbox:
        for _ in range(count // 8):
            for session in [sandbox.open_session(TASK) for _ in range(8)]:
                listings.append(session.run("ls -A . /tmp; touch litter /tmp/litter; setsid sleep 999 &").output)
                session.close()
    left = {name: len(now - before[name]) for name, now in held().items()}
    return left | {"unclean_sessions": sum("litter" in listing for listing in listings)}


def learner_ratio(num_turns: int = 20, num_tokens: int = 2000) -> float:
    """A GRPO step on episodes of many turns, over one on single replies of the same length in all."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from repairgym.actors.experience import Experience, Trajectory
    from repairgym.actors.learner import distributed
    from repairgym.actors.learner.config import GrpoConfig, LearnerConfig
    from repairgym.actors.learner.learner import Learner
    from repairgym.envs import Turn

    rng, listener = np.random.default_rng(0), distributed.listen("127.0.0.1")
    learner = Learner(LearnerConfig(), 0, listener.getsockname(), listener)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "num_hidden_layers": 4}

    def step_seconds(turns: int) -> float:
        action = num_tokens if turns == 1 else num_tokens // turns // 2

        def turn(number: int) -> Turn:
            observed = action * (1 + (number == 1)) if number else 0
            return Turn(
                "", "stop", rng.integers(999, size=observed), rng.integers(999, size=action), -rng.random(action)
            )

        episodes = [Trajectory.of([turn(number) for number in range(turns)], [reward]) for reward in (0, 1)]
        assert {len(each.token_ids) for each in episodes} == {num_tokens}
        return timed(lambda: learner.step([[0]], Experience.of(range(16), episodes)))[0]

    with tempfile.TemporaryDirectory() as folder, closing(listener):
        LlamaForCausalLM(LlamaConfig(vocab_size=999, **sizes)).save_pretrained(folder)
        learner.begin(folder, GrpoConfig(steps=99, max_logprob_gap=99), 0)
        many, one = zip(*((step_seconds(num_turns), step_seconds(1)) for _ in range(6)), strict=True)
    return median(many[1:]) / median(one[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", default=SandboxConfig().image, help="a Docker image with Python and bash")
    parser.add_argument("--count", type=int, default=20, help="how many environments each side opens")
    parser.add_argument("--idle", type=int, default=256, help="how many idle sessions are weighed")
    parser.add_argument("--soak", type=int, default=5000, help="after how many sessions the leftovers are counted")
    options = parser.parse_args()
    configs = {name: SandboxConfig(backend=name, image=options.image) for name in ("bubblewrap", "docker")}
    times = {"mini-swe-agent": theirs(options.image, options.count)}
    times |= {name: ours(config, options.count) for name, config in configs.items()}
    for name, own in times.items():
        print(f"{name:16}", ", ".join(f"{key} {value:.1f}" for key, value in own.items()), flush=True)
    figures, peer = {}, times["mini-swe-agent"]
    for prefix, name in (("", "docker"), ("bubblewrap_", "bubblewrap")):
        figures[f"{prefix}command_speedup"] = peer["command_ms"] / times[name]["command_ms"]
        figures[f"{prefix}open_speedup"] = peer["open_ms"] / times[name]["open_ms"]
        figures[f"{prefix}cold_open_speedup"] = peer["open_ms"] / times[name]["cold_open_ms"]
        figures[f"{prefix}idle_gigabytes"] = idle_gigabytes(configs[name], options.idle)
        print(f"Left after {options.soak} sessions under {name}:", leftovers(configs[name], options.soak), flush=True)
    figures["learner_ratio"] = learner_ratio()
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))
