"""The errors that Ray and its actors can cause."""


class ClusterError(Exception):
    """Ray, or an actor, failed in a way that ends the job."""


class Refused(ClusterError):
    """What the user asked for cannot be done."""


class DoesNotFit(Refused):
    """The job asks for more than the cluster has."""


class ActorLost(ClusterError):
    """An actor died, or missed its deadline. A new one can take over."""


class WorkLost(ClusterError):
    """An object went with the node that held it. Whoever asked for it can ask again."""


class WorkDropped(ClusterError):
    """One piece of work failed at every attempt. The pool goes on."""


class OutOfMemory(ClusterError):
    """A role ran out of its GPU's memory. The same work would fail again, but a smaller batch may fit."""

    def __init__(self, role: str, method: str, detail: str) -> None:
        super().__init__(role, method, detail)
        self.role, self.method, self.detail = role, method, detail

    def __str__(self) -> str:
        return f"the {self.role} ran out of memory in `{self.method}` ({self.detail})"
