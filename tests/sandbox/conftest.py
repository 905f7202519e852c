import os

import pytest

from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.grader import LocalGrader


@pytest.fixture(scope="session", params=["bubblewrap", pytest.param("docker", marks=pytest.mark.docker)])
def config(request):
    return SandboxConfig(backend=request.param, image=os.environ.get("REPAIRGYM_TEST_IMAGE", ""), slots=1, cache_size=0)


@pytest.fixture(scope="session")
def grader(config):
    """One slot, so that each run follows the last in the same container."""
    with LocalGrader(config) as started:
        yield started


@pytest.fixture
def grader_with(config):
    return lambda **changes: LocalGrader(config.model_copy(update=changes))
