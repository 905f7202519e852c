"""Stops pulling from a registry that has refused us for too many requests."""

import time

from repairgym.common import InfrastructureError

_QUIET_SECONDS = 120
"""Long enough to turn away the pulls that are queued. A process that goes on, such as `serve`, then tries again."""
_REMEDY = (
    "What has arrived is kept, so run the same command again once the limit has reset. To raise the limit, run "
    "`docker login` on each node that runs tests, or name a mirror in REPAIRGYM_MIRRORS or executor.registry_mirrors"
)


class RateLimited(InfrastructureError):
    """A registry's rate limit has been reached. That is no fault of one task, so no task is left out for it."""


class RateLimits:
    """Remembers which registries' limits were reached a moment ago. Threads may share it."""

    def __init__(self) -> None:
        self._reached: dict[str, tuple[float, str]] = {}

    def reached(self, registry: str, answer: str) -> RateLimited:
        """Notes the refusal, and returns the error to raise."""
        message = f"the rate limit of {registry} has been reached, so pulling has stopped ({answer}). {_REMEDY}"
        self._reached[registry] = (time.monotonic() + _QUIET_SECONDS, message)
        return RateLimited(message)

    def check(self, registry: str) -> None:
        until, message = self._reached.get(registry, (0, ""))
        if time.monotonic() < until:
            raise RateLimited(message)
