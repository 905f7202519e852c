"""The memory that a learner rank holds for each token of its share of a large step, beyond the model.

The model has no layers, so that a CPU can take the step. The figure is the growth of the process's peak resident
memory, from before the rank is sent its share to the end of the step. Each objective has a process of its own.
"""

import argparse
import ctypes
import json
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from transformers import LlamaConfig, LlamaForCausalLM

from repairgym.actors.experience import Experience, GroupSize, Trajectory
from repairgym.actors.learner import distributed
from repairgym.actors.learner.config import GrpoConfig, LearnerConfig, PpoConfig
from repairgym.actors.learner.learner import Learner
from repairgym.actors.learner.rank_batches import plan_rank_batches
from repairgym.envs.policy import Turn

VOCABULARY, GROUP_SIZE, PROMPT_TOKENS = 300, 8, 16
SETTINGS = {"steps": 9, "max_logprob_gap": 99}
OBJECTIVES = {
    "grpo": GrpoConfig(**SETTINGS),
    "ppo": PpoConfig(**SETTINGS),
    "grpo_minibatches": GrpoConfig(**SETTINGS, minibatches=2),
    "ppo_minibatches": PpoConfig(**SETTINGS, minibatches=2),
}


def received_group(seed: int, num_tokens: int, version: int) -> Experience:
    """Every token but a short prompt's is an action, which costs the most."""
    rng, versions = np.random.default_rng(seed), (version,) * num_tokens
    turns = [
        Turn("", "length", (), rng.integers(VOCABULARY, size=num_tokens), -rng.random(num_tokens), (), versions)
        for _ in range(GROUP_SIZE)
    ]
    trajectories = [Trajectory.of([turn], [rng.random()]) for turn in turns]
    return pickle.loads(pickle.dumps(Experience.of(rng.integers(VOCABULARY, size=PROMPT_TOKENS), trajectories)))


def resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(options: argparse.Namespace, folder: str) -> dict[str, float]:
    # Otherwise glibc keeps freed activations, and their amount varies by more than a share holds.
    ctypes.CDLL(None).mallopt(-3, 1 << 17)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 0}
    LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(folder)
    listener, objective = distributed.listen("127.0.0.1"), OBJECTIVES[options.objective]
    learner = Learner(LearnerConfig(), 0, listener.getsockname(), listener)
    learner.begin(folder, objective, 0)

    def peak_of_step(num_groups: int, num_ranks: int) -> tuple[int, int]:
        share = plan_rank_batches([GroupSize(options.tokens)] * num_groups, objective, "seed", num_ranks)[0]
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        groups = [received_group(seed, options.tokens, learner.version) for seed in share.groups]
        learner.step(share.updates, *groups)
        return resident("VmHWM"), len(groups) * GROUP_SIZE * options.tokens

    # A small step with micro-batches of the same size stands for the model and its activations.
    small_peak, small_tokens = peak_of_step(4, 1)
    peak, num_tokens = peak_of_step(options.samples // GROUP_SIZE, options.ranks)
    return {"share_tokens": num_tokens, "bytes_a_token": round((peak - small_peak) / (num_tokens - small_tokens), 1)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=4096)
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--ranks", type=int, default=8, help="the step is divided among these, and one of them is run")
    parser.add_argument("--objective", choices=OBJECTIVES, help="by default each in turn")
    if (options := parser.parse_args()).objective is None:
        for name in OBJECTIVES:
            subprocess.run([sys.executable, *sys.argv, "--objective", name], check=True)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps({"objective": options.objective, **measure(options, scratch)}), flush=True)
