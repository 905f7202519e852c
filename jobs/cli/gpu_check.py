"""One real training step on a cluster's GPUs."""

import tempfile
from collections.abc import Iterator, Sequence

from repairgym.cluster.errors import ClusterError
from repairgym.cluster.plan import node_resources
from repairgym.cluster.session import ray_session
from repairgym.common.errors import InfrastructureError
from repairgym.common.rows import read_rows
from repairgym.jobs.cli.doctor import Finding
from repairgym.jobs.recipes.loading import load_recipe
from repairgym.jobs.store.run_folder import RunFolder
from repairgym.jobs.training.train import train

_ON_ONE_GPU = ("rollout.gpus=0.4", "rollout.sleep=true", "learner.gpus=0.6")


def check_gpus(overrides: Sequence[str]) -> Iterator[Finding]:
    """Its run folder is made in the working directory, which the learner's nodes must see, and is then deleted."""
    with ray_session(load_recipe("gpu-check", overrides).cluster.address):
        num_gpus = sum(node.get("GPU", 0) for node in node_resources())
        with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=".") as scratch:
            recipe = load_recipe("gpu-check", [f"run_dir={scratch}", *_ON_ONE_GPU * (num_gpus == 1), *overrides])
            if not num_gpus and any(demand.gpus for demand in recipe.demands):
                yield Finding(
                    "Training step", False, "Ray has no GPU; join a cluster with cluster.address=HOST:PORT", True
                )
                return
            try:
                train(recipe)
            except (InfrastructureError, ClusterError) as error:
                yield Finding("Training step", False, str(error), True)
                return
            *_, step = (row.fields for row in read_rows(RunFolder(recipe.run_dir).metrics))
    sampler = "vLLM" if recipe.rollout.uses_vllm else "transformers"
    yield Finding(
        "Training step", True, f"{sampler} and ZeRO-{recipe.learner.zero_stage}, in {step['step_seconds']:.1f} s"
    )
    yield Finding("Weight transfer", True, f"sampler and learner then differ by {step['logprob_gap']:.1g} nats a token")
