"""Scorers as a pool of Ray actors."""

from repairgym.actors.scorer.config import ScorerConfig
from repairgym.actors.scorer.worker import Scorer
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.pool import Pool
from repairgym.common import InputError


def scorer_pool(config: ScorerConfig, allocation: Allocation) -> Pool:
    device = "cuda" if config.gpus else "cpu"
    return Pool(allocation, Scorer, (device,), deadline=config.deadline_seconds, fatal=(InputError,))
