"""A cluster as a user reaches it: through the dashboard's port alone, which serves Ray's Jobs and State APIs."""

import asyncio
import contextlib
import logging
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import requests
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled
from ray.exceptions import RayError
from ray.job_submission import JobSubmissionClient
from ray.util import state
from ray.util.state.exception import RayStateApiException

from repairgym.cluster.errors import ClusterError, Refused
from repairgym.cluster.network import check_reachable

STOP_SECONDS = 600
"""A job that is told to stop has this long to finish its step and save it."""
_HIDDEN = "repairgym_head_job"  # The metadata key of the jobs that `head_job` runs.
_POLL_SECONDS = 0.3
_TRANSFER_SECONDS = 24 * 3600


class Dashboard:
    """A client of one cluster's dashboard, which submits, follows and stops jobs."""

    def __init__(self, address: str) -> None:
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        for name in ("ray", "ray.dashboard.modules.dashboard_sdk", "ray.dashboard.modules.job.sdk"):
            logging.getLogger(name).setLevel(logging.ERROR)
        try:
            check_reachable(self.address)
            self._jobs = JobSubmissionClient(self.address)
        except (OSError, ValueError) as error:
            advice = "use --address, or `repairgym cluster up`"
            raise ClusterError(f"no Ray dashboard answers at {self.address} ({error}); {advice}") from None
        except (RuntimeError, RayError) as error:
            advice = "set RAY_AUTH_TOKEN to the cluster's token"
            raise ClusterError(f"{self.address} refused us; {advice}: {error}") from None

    def nodes(self) -> list[Any]:
        with self._translating_errors():
            return list(state.list_nodes(self.address, limit=10_000, raise_on_missing_output=False))

    def jobs(self) -> list[Any]:
        """Lists the jobs that users have submitted, oldest first."""
        with self._translating_errors():
            found = [job for job in self._jobs.list_jobs() if job.submission_id and _HIDDEN not in (job.metadata or {})]
        return sorted(found, key=lambda job: job.start_time or 0)

    def job(self, job_id: str) -> Any:
        with self._translating_errors():
            try:
                return self._jobs.get_job_info(job_id)
            except RuntimeError as error:
                if "does not exist" not in str(error):
                    raise
        raise Refused(f"there is no job {job_id} at {self.address}; see `repairgym jobs list`")

    def submit(self, name: str, command: Sequence[str], folder: Path) -> str:
        """Starts a job and returns its id. The command runs in a copy of the folder, and so do its actors."""
        environment = {"working_dir": str(folder), "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}}
        return self._submit(command, submission_id=f"{name}-{uuid.uuid4().hex[:6]}", runtime_env=environment)

    def logs(self, job_id: str) -> str:
        with self._translating_errors():
            return str(self._jobs.get_job_logs(self.job(job_id).submission_id))

    def follow(self, job_id: str, show: Callable[[str], object]) -> Any:
        """Shows the log until the job ends, and returns the job. Ray's stream would go on for 2 or 3 s longer."""
        num_shown = 0

        async def tail() -> None:
            nonlocal num_shown
            async for text in self._jobs.tail_job_logs(self.job(job_id).submission_id):
                show(text)
                num_shown += len(text)

        async def tail_until_end() -> None:
            tailing = asyncio.create_task(tail())
            while not (await asyncio.wait([tailing], timeout=_POLL_SECONDS))[0]:
                with contextlib.suppress(ClusterError):  # The stream may outlast a fault of the network.
                    if self.job(job_id).status.is_terminal():
                        show(self.logs(job_id)[num_shown:])
                        tailing.cancel()
                        return
            tailing.result()

        with self._translating_errors():
            asyncio.run(tail_until_end())
        return self._await_end(job_id, 30)

    def stop(self, job_id: str) -> Any:
        with self._translating_errors():
            self._jobs.stop_job(self.job(job_id).submission_id)
        return self._await_end(job_id, STOP_SECONDS + 30)

    @contextlib.contextmanager
    def head_job(self, command: Sequence[str], marker: str, seconds: float) -> Iterator[tuple[Any, str]]:
        """Runs a short job on the head, and yields it and what it printed after `marker`. It is not listed."""
        job_id = self._submit(command, metadata={_HIDDEN: ""})
        try:
            deadline = time.monotonic() + seconds
            while True:
                job, log = self.job(job_id), self.logs(job_id)
                if log.endswith("\n") and (answer := log.partition(f"\n{marker}")[2]):
                    break
                if job.status.is_terminal() or time.monotonic() > deadline:
                    cause = (log.splitlines()[1:] or [job.message])[-1].removeprefix("error: ")
                    raise (Refused if job.driver_exit_code == 2 else ClusterError)(cause)
                time.sleep(_POLL_SECONDS)
            yield self.job(job_id), answer.splitlines()[0]
        finally:
            with contextlib.suppress(ClusterError), self._translating_errors():
                self.stop(job_id)
                self._jobs.delete_job(job_id)

    def read_file(self, node_id: str, name: str) -> Iterator[bytes]:
        """Streams a file from a node's log folder. Ray's own `get_log` would need the cluster's internal port."""
        query = {"node_id": node_id, "filename": name, "lines": -1, "timeout": _TRANSFER_SECONDS}
        options = {"headers": get_auth_headers_if_auth_enabled({}), "stream": True, "timeout": 600}
        with self._translating_errors(), requests.get(f"{self.address}/api/v0/logs/file", query, **options) as reply:
            reply.raise_for_status()
            yield from reply.iter_content(1 << 20)

    def _submit(self, command: Sequence[str], **options: Any) -> str:
        """With `exec`, the signal to stop reaches the command alone, and the job lasts as long as the command does."""
        with self._translating_errors():
            return str(self._jobs.submit_job(entrypoint=f"exec {shlex.join(command)}", **options))

    def _await_end(self, job_id: str, seconds: float) -> Any:
        deadline = time.monotonic() + seconds
        while not (job := self.job(job_id)).status.is_terminal():
            if time.monotonic() > deadline:
                raise ClusterError(f"waited {seconds:g} s for the job {job_id} to end")
            time.sleep(_POLL_SECONDS)
        return job

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, RayError, RayStateApiException) as error:
            raise ClusterError(f"the dashboard at {self.address} failed: {str(error)[-500:]}") from None
