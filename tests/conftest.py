import os
import shutil
import signal
import sys
from importlib.util import find_spec

import pytest
from hypothesis import settings

from repairgym.cluster.local.limits import shorten_spinning

shorten_spinning()  # As in a role. Torch in this process shares the cores with the other half of the tests.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["VLLM_CPU_KVCACHE_SPACE"] = "1"
os.environ.pop("RAY_ADDRESS", None)
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

SERVICE_TOOLS = ("ip", "nsenter", "kube-apiserver", "kubectl", "etcd", "prometheus", "minio")

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("docker") and "REPAIRGYM_TEST_IMAGE" not in os.environ:
        pytest.skip("set REPAIRGYM_TEST_IMAGE to an image of a running Docker engine")
    if item.get_closest_marker("vllm") and find_spec("vllm") is None:
        pytest.skip("vLLM is not installed")
    if item.get_closest_marker("service") and (os.geteuid() or not all(map(shutil.which, SERVICE_TOOLS))):
        pytest.skip(f"run as root, with {', '.join(SERVICE_TOOLS)} on PATH; see .ci/tools")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("REPAIRGYM_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"skipped, but REPAIRGYM_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def data():
    from pathlib import Path

    if "REPAIRGYM_DATA" not in os.environ:
        pytest.skip("set REPAIRGYM_DATA to the folder of public benchmark data")
    return Path(os.environ["REPAIRGYM_DATA"])


@pytest.fixture(scope="module")
def module_cache(tmp_path_factory):
    """An empty cache of prepared environments, which the tests of one module share."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPAIRGYM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A Llama with random weights, tied embeddings, and padding equal to its end token."""
    from repairgym.jobs.recipes.schema import ScratchModel
    from repairgym.jobs.training.inputs.scratch import create_model
    from repairgym.tasks.suites.micro import micro_tasks

    folder = tmp_path_factory.mktemp("tiny")
    texts = [text for task in micro_tasks(30) for text in (task.description, task.files["main.py"])]
    create_model(ScratchModel(width=64, layers=2, heads=2, vocabulary=320), texts, 0, folder)
    return str(folder)


@pytest.fixture(scope="session")
def cluster():
    """One Ray for all tests that drive actors themselves. Its workers can import `support`."""
    from repairgym.cluster.session import ray_session

    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
    with ray_session():
        yield


@pytest.fixture(scope="session")
def on_gpu(pytestconfig):
    import torch

    if (is_asked := pytestconfig.option.markexpr == "gpu") and not torch.cuda.is_available():
        pytest.skip("there is no GPU; without `-m gpu` these tests run on the CPU")
    return is_asked


@pytest.fixture(scope="session")
def new_learner(on_gpu):
    """Makes a one-rank DeepSpeed learner in this process, which can join a process group only once."""
    import copy

    from repairgym.actors.learner import distributed
    from repairgym.actors.learner.config import LearnerConfig
    from repairgym.actors.learner.learner import Learner

    listener = distributed.listen("127.0.0.1")
    joined = Learner(LearnerConfig(gpus=int(on_gpu)), 0, listener.getsockname(), listener)

    def make(model, objective, **settings):
        learner = copy.copy(joined)
        learner._config = LearnerConfig(gpus=int(on_gpu), **settings)
        learner.begin(model, objective, 0)
        return learner

    return make


@pytest.fixture(scope="session")
def open_vllm(new_learner):
    """Builds a vLLM sampler in this process, for a `with` block.

    The learner must form the process group first, because vLLM can use an existing one and the learner cannot. An
    engine that shuts down must then leave that group alone.
    """
    import gc
    from contextlib import contextmanager

    from repairgym.actors.rollout.config import RolloutConfig
    from repairgym.actors.rollout.engines import make_sampler

    @contextmanager
    def open_sampler(source, **settings):
        sampler = make_sampler(RolloutConfig(backend="vllm", **settings), source)
        from vllm.distributed import parallel_state

        try:
            yield sampler
        finally:
            with pytest.MonkeyPatch.context() as patches:
                patches.setattr(parallel_state, "destroy_distributed_environment", lambda: None)
                batcher = sampler._batcher
                batcher.run_when_idle(lambda: None)
                batcher._engine.engine_core.shutdown()
            del batcher._engine, sampler._engine, sampler._adapter  # So that this process can build another.
            gc.collect()

    return open_sampler


@pytest.fixture(scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)])
def engine(request, model_source, open_vllm):
    """Each kind of sampler, for the model that the module's `model_source` fixture names."""
    from repairgym.actors.rollout.config import RolloutConfig
    from repairgym.actors.rollout.engines import make_sampler

    if request.param == "vllm":
        with open_vllm(model_source) as sampler:
            yield sampler
    else:
        yield make_sampler(RolloutConfig(backend="transformers"), model_source)


@pytest.fixture(autouse=True)
def _unsharded_loading():
    """While a ZeRO-3 learner lives, transformers shards every model that its process loads."""
    yield
    if integration := sys.modules.get("transformers.integrations.deepspeed"):
        integration.unset_hf_deepspeed_config()
