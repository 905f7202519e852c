"""How the cluster can fail."""


class ClusterError(Exception):
    """Ray, or an actor, failed in a way that ends the job."""


class DoesNotFit(ClusterError):
    """The job asks for more than the cluster has."""


class WorkDropped(ClusterError):
    """One piece of work failed at every attempt. The pool goes on."""
