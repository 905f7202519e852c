"""A run folder in object storage. The driver works in a local copy, and sends what changes."""

import contextlib
import itertools
import re
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from repairgym.common import Bucket, InfrastructureError, InputError, stamp_of
from repairgym.jobs.store.folders import delete

_LEASE = ".lease"
_RENEW_SECONDS, _EXPIRY_SECONDS = 2, 10
_MODEL_FILES = re.compile(
    r"(stages/[^/]+/)?(model|adapter|last-good)/.*|stages/[^/]+/checkpoints/[^/]+/(?!manifest\.json$).*"
)
"""Weights and checkpoints are not mirrored: the learner uploads them, and whoever needs them fetches them."""


class Mirror:
    """Keeps a folder in object storage in step with a local copy, under a lease that admits one driver."""

    def __init__(self, uri: str, local: Path) -> None:
        self.bucket, self._local = Bucket(uri), local
        self._sent: dict[str, tuple[int, int]] = {}
        self._is_superseded = False

    @contextlib.contextmanager
    def opened(self, marker: str) -> Iterator[None]:
        names = self.bucket.listing()
        if names and marker not in names:
            raise InputError(f"{self.bucket.uri} is not empty and is not a run folder; choose another")
        self.bucket.write(marker, b"")
        with self._leased():
            for path in self._local.iterdir():
                if path.name != marker:
                    delete(path)
            self.bucket.download(self._local, lambda name: name != _LEASE and not _MODEL_FILES.fullmatch(name))
            self._sent = self._stamps()
            try:
                yield
            finally:
                self.push()

    def push(self) -> None:
        """Uploads what has changed: data first, from the oldest on, and completion markers last."""
        self._check_lease()
        changed = {name: stamp for name, stamp in self._stamps().items() if self._sent.get(name) != stamp}
        for name in sorted(changed, key=lambda name: (_is_completion_marker(name), changed[name][1])):
            self.bucket.upload(self._local / name, name)
            self._sent[name] = changed[name]

    def remove(self, name: str) -> None:
        """Deletes a file or a folder from storage, completion markers first."""
        self._check_lease()
        for each in sorted(self.bucket.listing(name) or [name], key=_is_completion_marker, reverse=True):
            self.bucket.delete(each)

    def _stamps(self) -> dict[str, tuple[int, int]]:
        return {str(path.relative_to(self._local)): stamp_of(path) for path in self._local.rglob("*") if path.is_file()}

    def _check_lease(self) -> None:
        if self._is_superseded:
            raise InfrastructureError(f"another run has taken over {self.bucket.uri}")

    @contextlib.contextmanager
    def _leased(self) -> Iterator[None]:
        """Stands in for a lock. The driver keeps rewriting a file, and counts as dead once it stops doing so."""
        found = self.bucket.read(_LEASE)
        if found:
            time.sleep(_EXPIRY_SECONDS)
            if self.bucket.read(_LEASE) not in (found, None):
                raise InputError(f"another run is using {self.bucket.uri}")
        owner, released = uuid.uuid4().hex.encode(), threading.Event()

        def renew() -> None:
            counts = itertools.count()
            while not released.wait(_RENEW_SECONDS):
                with contextlib.suppress(InfrastructureError):
                    if not (self.bucket.read(_LEASE) or owner).startswith(owner):
                        self._is_superseded = True
                        return
                    self.bucket.write(_LEASE, b"%s %d" % (owner, next(counts)))

        self.bucket.write(_LEASE, owner)
        renewing = threading.Thread(target=renew, daemon=True)
        renewing.start()
        try:
            yield
        finally:
            released.set()
            renewing.join()
            if not self._is_superseded:
                self.bucket.delete(_LEASE)


def _is_completion_marker(name: str) -> bool:
    return name == "tasks.jsonl" or name.endswith(("/result.json", "/manifest.json"))
