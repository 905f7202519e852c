"""Brings a checkpoint from object storage to a rank's node, without the shards of other nodes' ranks."""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch.distributed

from repairgym.common import Bucket, copy_folder, is_remote, local_copy

_SHARD = re.compile(r"zero_pp_rank_(\d+)_")


@contextlib.contextmanager
def local_checkpoint(location: str, rank: int) -> Iterator[str]:
    """Yields a folder from which DeepSpeed can load this rank's state. All ranks must call it."""
    if not is_remote(location):
        yield location
        return

    def is_needed(name: str) -> bool:
        shard = _SHARD.search(name)
        return shard is None or int(shard[1]) == rank

    folder = local_copy(location, wanted=is_needed)
    for name in Bucket(location).listing():  # DeepSpeed wants every shard to exist, though it reads only its own.
        Path(folder, name).open("a").close()
    yield folder
    torch.distributed.barrier()  # The ranks of a node share its copy.
    shutil.rmtree(copy_folder(location), ignore_errors=True)
