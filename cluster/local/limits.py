"""What a Ray that we start may take of this machine. Ray itself reads a container's limits."""

import os

_OBJECT_STORE_SHARE = 0.2


def node_cores() -> int:
    """Ray's own count ignores the cores that we are pinned to, and rounds a quota of half a core down to none."""
    from ray._private.utils import get_num_cpus

    return max(min(int(get_num_cpus(override_docker_cpu_warning=True)), len(os.sched_getaffinity(0))), 1)


def object_store_bytes() -> int:
    """A share of the memory, within Ray's own bound. Ray keeps a store on disk if /dev/shm is too small for it."""
    from ray._common.utils import get_system_memory
    from ray._private.utils import resolve_object_store_memory

    memory = get_system_memory()
    return min(int(memory * _OBJECT_STORE_SHARE), int(resolve_object_store_memory(memory)))


def shorten_spinning() -> None:
    """Has a waiting thread of torch soon sleep, and leave its core to another role. It must come before torch's import.

    At a tenth of this count it would also sleep between a small model's operations, which then take twice as long.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
