"""Keeps containers warm between runs."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.bubblewrap import BubblewrapContainer
from repairgym.sandbox.containers.command import Command, Outcome
from repairgym.sandbox.containers.container import Container, ContainerError, ContainerSpec

MAX_CONTAINERS = 4
_MAX_IDLE_BYTES = 256 << 20
"""The most memory that the copies of repositories may hold in a slot's other containers."""


class Slot:
    """A few warm containers, one for each recent environment, used by one thread at a time."""

    def __init__(self, config: SandboxConfig) -> None:
        self.config = config
        self._containers: OrderedDict[tuple[ContainerSpec, bool], Container] = OrderedDict()
        self._closed = threading.Event()

    def run(self, command: Command, environment: ContainerSpec) -> Outcome:
        """Runs a command. A container that fails, or that cannot be made clean again, is replaced at its next use."""
        return self.run_in_turn([command], environment)

    def run_in_turn(self, commands: Sequence[Command], environment: ContainerSpec) -> Outcome:
        """Runs commands in one container until one passes a limit. Only a writable one keeps files between them."""
        # Long-lived helpers get a container of their own, out of every candidate's reach.
        key = (environment, commands[0].ask is not None)
        container = self._containers.pop(key, None) or self._start(environment)
        self._containers[key] = container
        try:
            if self._closed.is_set():
                raise ContainerError("the sandbox was closed")
            for command in commands:
                if (outcome := container.run(command)).limit:
                    break
            return outcome
        except ContainerError:
            container.is_clean = False
            raise
        finally:
            if not container.is_clean:
                self._containers.pop(key).close()

    def holds(self, environment: ContainerSpec) -> bool:
        return (environment, False) in self._containers

    def close(self) -> None:
        """Closes the containers. Another thread may call it to interrupt a run."""
        self._closed.set()
        for container in list(self._containers.values()):
            container.close()

    def _start(self, environment: ContainerSpec) -> Container:
        if self._closed.is_set():
            raise ContainerError("the sandbox was closed")
        for key in list(self._containers):
            others = sum(each.kept_bytes for own, each in self._containers.items() if own[0] != environment)
            if len(self._containers) >= MAX_CONTAINERS or (others > _MAX_IDLE_BYTES and key[0] != environment):
                self._containers.pop(key).close()
        return start_container(self.config, environment)


def start_container(config: SandboxConfig, environment: ContainerSpec) -> Container:
    if environment.writable_folder is not None:
        from repairgym.sandbox.containers.writable import WritableContainer

        return WritableContainer(environment)
    if config.backend == "bubblewrap" and environment.image is None:
        return BubblewrapContainer(config, environment)
    from repairgym.sandbox.containers.docker_engine import DockerContainer

    return DockerContainer(config, environment)
