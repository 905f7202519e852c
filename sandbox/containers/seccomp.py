"""A system-call filter for bubblewrap. Docker's default profile does the same job there."""

import errno
import platform
import struct

from repairgym.common import InfrastructureError

# System-call numbers on x86-64 and arm64. These reach the host's key rings, make namespaces or add attack surface.
_REFUSED = {
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "unshare": (272, 97),
    "setns": (308, 268),
    "mount": (165, 40),
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
    "syslog": (103, 116),
}
_CLONE, _CLONE3, _CLONE_NEWUSER = (56, 220), 435, 0x10000000
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_X32_CALLS = 0x40000000

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000


def seccomp_program() -> bytes:
    """Builds the filter as a classic BPF program, which is what `bwrap --seccomp` reads."""
    if platform.machine() not in _ARCHITECTURES:
        raise InfrastructureError(f"the bubblewrap sandbox does not support {platform.machine()}; use Docker")
    column, architecture = _ARCHITECTURES[platform.machine()]

    def step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
        return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)

    def refuse(test: int, value: int, error: int = errno.EPERM) -> bytes:
        return step(test, value, skip_if_false=1) + step(_RETURN, _FAIL_WITH | error)

    steps = [
        step(_LOAD, _ARCHITECTURE),
        step(_IF_EQUAL, architecture, skip_if_true=1),
        step(_RETURN, _FAIL_WITH | errno.ENOSYS),
        step(_LOAD, _NUMBER),
        refuse(_IF_AT_LEAST, _X32_CALLS),
        *(refuse(_IF_EQUAL, numbers[column]) for numbers in _REFUSED.values()),
        # A filter cannot read the flags of clone3. The C library falls back to clone.
        refuse(_IF_EQUAL, _CLONE3, errno.ENOSYS),
        step(_IF_EQUAL, _CLONE[column], skip_if_false=3),
        step(_LOAD, _FIRST_ARGUMENT),
        refuse(_IF_ANY_BIT, _CLONE_NEWUSER),
        step(_RETURN, _ALLOW),
    ]
    return b"".join(steps)
