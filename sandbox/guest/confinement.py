"""What a new process does to itself before a repair runs in it. It suits Python 3.6."""

import ctypes
import fcntl
import os
import resource
from typing import List, Sequence

_PR_SET_DUMPABLE = 4
_prctl = ctypes.CDLL(None).prctl


def take_descriptors(descriptors: Sequence[int]) -> None:
    """Numbers them from 0, and closes all others."""
    # They are first moved out of the way, since one of them may have a number that another is to get.
    for number, descriptor in enumerate([fcntl.fcntl(each, fcntl.F_DUPFD, 16) for each in descriptors]):
        os.dup2(descriptor, number)
    os.closerange(len(descriptors), 256)


def lower_limits(limits: List[List[int]]) -> None:
    """Sets each kind of resource limit to its value, for good."""
    for kind, value in limits:
        ceiling = resource.getrlimit(kind)[1]
        allowed = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
        resource.setrlimit(kind, (allowed, allowed))


def set_dumpable(is_dumpable: bool) -> None:
    """The memory and descriptors of a process that is not dumpable are closed to others of the same user."""
    _prctl(_PR_SET_DUMPABLE, int(is_dumpable), 0, 0, 0)
