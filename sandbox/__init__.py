"""Runs a candidate's tests in a container and returns a verdict."""

from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.containers.container import ContainerError
from repairgym.sandbox.coverage import Coverage, measure_coverage
from repairgym.sandbox.environments.prepared import Environments, Prepared, environment_key
from repairgym.sandbox.grader import LOOK_AHEAD, LocalGrader, Sandbox
from repairgym.sandbox.program import Program, ProgramRun
from repairgym.sandbox.environments.rate_limits import RateLimited
from repairgym.sandbox.requirements import Requirements
from repairgym.sandbox.sessions.session import CommandResult, Session, SessionLimits, clipped
