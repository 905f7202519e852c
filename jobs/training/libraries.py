"""Starts a run's Ray, and loads the large libraries as few times as it can."""

import contextlib
from collections.abc import Iterator

from repairgym.cluster.imports import import_quickly
from repairgym.cluster.local.forks import Preload
from repairgym.cluster.local.limits import shorten_spinning
from repairgym.cluster.session import ray_session
from repairgym.jobs.console import announce_dashboard
from repairgym.jobs.recipes.schema import ClusterConfig
from repairgym.jobs.resources.machine import installed_gpus

_LIBRARIES = Preload(
    driver=[f"transformers.{name}" for name in ("modeling_layers", "modeling_utils", "models.auto.tokenization_auto")],
    workers=["repairgym.actors.learner.learner", "repairgym.actors.rollout.transformers_sampler"],
)


@contextlib.contextmanager
def training_session(config: ClusterConfig, *, may_fork: bool) -> Iterator[None]:
    """On a machine with GPUs no role is a fork, because importing a library there may start CUDA."""
    shorten_spinning()
    preload = _LIBRARIES if may_fork and not installed_gpus() else None
    with ray_session(config.address, dashboard=config.dashboard, announce=announce_dashboard, preload=preload):
        import_quickly([*_LIBRARIES.driver, "repairgym.jobs.training.startup"], freeze=may_fork)
        yield
