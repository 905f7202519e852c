"""Train language models to repair code, with rewards from running tests.

These names are the Python API. Each is imported when it is first used, because every command imports this file.
"""

from typing import TYPE_CHECKING

__all__ = ["grade", "load_tasks", "make_env", "save_tasks", "train"]
__all__ += ["Attempt", "Credit", "InfrastructureError", "InputError", "RepairEnv", "Task", "Verdict"]
__all__ += ["GroupRewards", "TokenBatch"]

if TYPE_CHECKING:
    from repairgym.actors.learner.objectives.inputs import GroupRewards, TokenBatch
    from repairgym.common import InfrastructureError, InputError
    from repairgym.envs import RepairEnv
    from repairgym.jobs.scripting import grade, make_env, save_tasks, train
    from repairgym.rewards import Attempt, Credit
    from repairgym.tasks import Task, Verdict, load_tasks
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'repairgym' has no attribute {name!r}")
        if name in ("GroupRewards", "TokenBatch"):  # The other names do not need `actors`, which is slow to import.
            from repairgym.actors.learner.objectives import inputs

            return getattr(inputs, name)
        from repairgym.jobs import scripting

        return getattr(scripting, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
