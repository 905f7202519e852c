"""The learner's checkpoints in a real S3 server, on loopback."""

from pathlib import Path

import pytest

from repairgym.actors.learner.checkpoints import local_checkpoint
from repairgym.actors.learner.config import SftConfig
from repairgym.common import Bucket
from support import take_step, uneven_groups

pytestmark = [pytest.mark.service, pytest.mark.slow]
CHECKPOINT = "s3://bucket/step-1"


def test_a_rank_fetches_no_other_ranks_shard(storage, new_learner, tiny_model, tmp_path):
    learner = new_learner(tiny_model, SftConfig(steps=9, lr=1e-2), zero_stage=2)
    take_step(learner, *uneven_groups(tiny_model))
    learner.save_checkpoint(CHECKPOINT)
    bucket = Bucket(CHECKPOINT)
    [own] = [name for name in bucket.listing() if "zero_pp_rank_0_" in name]
    others = [own.replace("zero_pp_rank_0_", f"zero_pp_rank_{rank}_") for rank in (1, 10)]
    for name in others:
        bucket.copy(own, name)
    for rank, expected in enumerate([own, others[0]]):
        with local_checkpoint(CHECKPOINT, rank) as folder:
            assert [name for name in (own, *others) if Path(folder, name).stat().st_size] == [expected]
            assert next(Path(folder).rglob("mp_rank_00_model_states.pt")).stat().st_size
        assert not Path(folder).exists()
