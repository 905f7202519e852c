"""Keeps what has been learnt and compiled for each environment's pytest: in memory, and beside its repository."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.container import ContainerSpec
from repairgym.sandbox.warm.kept_files import KeptFile
from repairgym.tasks import PytestTests

_MAX_RECORDS, _MAX_BYTES = 4096, 256 << 20
Version = tuple[str, str]
"""A file's path, and the digest of its text."""


@dataclass(frozen=True)
class Findings:
    """What the trials of an environment have found. Each trial replaces it with a larger one."""

    is_forkable: dict[Version, bool] = field(default_factory=dict)
    """For each test module that has been tried, whether a fork gives it the results of a new process."""
    libraries: tuple[str, ...] = ()
    unfit: frozenset[str] = frozenset()
    """The packages that cannot be imported ahead."""
    compiled: dict[str, dict[str, dict[str, bytes]]] = field(default_factory=dict)
    """The code of each path and digest, by the names that the guest has given it."""

    @property
    def num_bytes(self) -> int:
        return sum(len(code) for texts in self.compiled.values() for each in texts.values() for code in each.values())


class Record:
    """An environment's findings, and their file. Hold `lock` to change them."""

    def __init__(self, file: KeptFile) -> None:
        self._file, self.lock = file, threading.Lock()
        self.findings, self.num_bytes = Findings(), 0
        self.num_runs: Counter[Version] = Counter()
        """How often each test module has run without a trial."""
        self.digests: dict[str, str] = {}
        """Those of the repository's own files, as far as they have been needed."""
        self.reload()

    def reload(self) -> None:
        """Takes what other processes have found."""
        if kept := self._file.read():
            self._keep(Findings(**kept))

    def update(self, findings: Findings) -> None:
        self._keep(findings)
        self._file.write(vars(findings))

    def _keep(self, findings: Findings) -> None:
        self.findings, self.num_bytes = findings, findings.num_bytes


_records: OrderedDict[Hashable, Record] = OrderedDict()
_lock = threading.Lock()


def record_of(config: SandboxConfig, environment: ContainerSpec, tests: PytestTests, owner: Hashable) -> Record:
    """The record for this way of starting pytest. Without a repository, each `owner` has its own."""
    # The mounts differ by the files that each task masks, and the tokens and folders stand for the rest.
    settings = (
        replace(environment, mounts=(), private_tree=None),
        tests.activate,
        sorted(tests.env.items()),
        tests.options,
    )
    key = (config.image_for(environment.image), repr(settings), environment.tree or owner)
    with _lock:
        record = _records.get(key)
    if record is None:
        record = Record(KeptFile(config, environment, "pytest", settings))
    with _lock:
        record = _records.setdefault(key, record)
        _records.move_to_end(key)
        while len(_records) > _MAX_RECORDS or (record.num_bytes and _held_by_others(record) > _MAX_BYTES):
            _records.popitem(last=False)
    return record


def _held_by_others(record: Record) -> int:
    return sum(each.num_bytes for each in _records.values()) - record.num_bytes
