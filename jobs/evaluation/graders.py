"""A grader for a command: on this machine, or spread over a Ray cluster."""

import contextlib
from collections.abc import Iterator, Sequence

from repairgym.sandbox import LocalGrader, Requirements, Sandbox, SandboxConfig
from repairgym.tasks import Task

_CORES_PER_EXECUTOR = 8


@contextlib.contextmanager
def open_grader(
    config: SandboxConfig, tasks: Sequence[Task], address: str | None = None, *, may_drop: bool = False
) -> Iterator[Sandbox]:
    """Starts a grader. Raises before yielding if the sandbox lacks something that the tasks need.

    A caller that `may_drop` tasks finds out for itself which repositories are missing.
    """
    requirements = Requirements.of(tasks, with_repositories=not may_drop)
    if address is None:
        with LocalGrader(config) as grader:
            grader.check(requirements)
            yield grader
        return
    from repairgym.cluster.session import ray_session

    with ray_session(address):
        from repairgym.actors import ExecutorConfig
        from repairgym.actors.executor.actor import ExecutorPool
        from repairgym.cluster.plan import SANDBOX, check_free, make_plan, node_resources

        nodes = node_resources()
        cores = SANDBOX if any(node.get(SANDBOX) for node in nodes) else "CPU"
        workers = sum(max(int(node[cores]) // _CORES_PER_EXECUTOR, 1) for node in nodes if node.get(cores))
        executor = ExecutorConfig(**config.model_dump(), workers=max(workers, 1))
        plan = make_plan([executor.demand], nodes, "grade")
        check_free(plan)
        with contextlib.closing(ExecutorPool(executor, plan["executor"], requirements)) as pool:
            pool.wait_until_ready()
            yield pool
