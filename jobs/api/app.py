"""The API as a Ray Serve application."""

import json
import logging
import os
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from ray import serve

from repairgym.cluster.errors import ClusterError
from repairgym.common import InfrastructureError, InputError
from repairgym.common.schema import explain, validating
from repairgym.jobs.api.backend import Backend
from repairgym.jobs.api.config import TOKEN_VARIABLE, ServiceConfig
from repairgym.jobs.api.gate import TRY_AGAIN, Gate, digest, refusal
from repairgym.jobs.api.peers import peer_routes
from repairgym.jobs.api.routes import own_routes
from repairgym.jobs.api.sessions import session_routes
from repairgym.jobs.console import say


class _AsciiResponse(JSONResponse):
    """JSON in ASCII, since a program's output may hold characters that UTF-8 cannot encode."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


class Api:
    """The API's one replica, which owns the pools. Serve replaces it if one of them fails for good."""

    def __init__(self, config: ServiceConfig, token_digest: bytes | None) -> None:
        self._backend, self._token_digest = Backend(config), token_digest

    def __serve_build_asgi_app__(self) -> FastAPI:
        release = version("repairgym")
        app = FastAPI(title="RepairGym", version=release, default_response_class=_AsciiResponse, redoc_url=None)
        app.include_router(own_routes(self._backend))
        app.include_router(session_routes(self._backend))
        app.include_router(peer_routes(self._backend))
        app.add_middleware(Gate, config=self._backend.config, token_digest=self._token_digest)
        for kind in (RequestValidationError, InputError, InfrastructureError, ClusterError):
            app.add_exception_handler(kind, _explain)
        return app

    def check_health(self) -> None:
        self._backend.check_health()

    def __del__(self) -> None:
        if backend := getattr(self, "_backend", None):
            backend.close()


async def _explain(_: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        return refusal(422, explain(error).replace("body.", "").removeprefix("body: "))  # type: ignore[arg-type]
    return refusal(422 if isinstance(error, InputError) else TRY_AGAIN, str(error))


def build(args: Mapping[str, Any]) -> Any:
    """Builds the API for a Serve config or a RayService. Those may listen anywhere, so a token is required."""
    if not (token := os.environ.get(TOKEN_VARIABLE)):
        raise InputError(f"set {TOKEN_VARIABLE} on the head, to the token that requests must bring")
    with validating("the arguments"):
        return _application(ServiceConfig.model_validate(args), token)


def run(config: ServiceConfig, host: str, port: int, token: str | None) -> None:
    """Serves the API until it is interrupted."""
    if serve.status().proxies:
        raise InputError("Ray Serve already runs on this cluster, at an address that is not ours to choose")
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port}, logging_config=quiet)
        try:
            serve.run(_application(config, token), name="repairgym", logging_config=quiet)
        except RuntimeError as error:
            causes = [line.partition(": ")[2] for line in str(error).splitlines() if line.startswith("repairgym.")]
            raise ClusterError(f"the API did not start: {causes[-1] if causes else error}") from None
        say(f"Serving on http://{host}:{port}, with its reference at /docs. Ctrl-C stops it.")
        while True:
            time.sleep(3600)
    finally:
        serve.shutdown()


def _application(config: ServiceConfig, token: str | None) -> Any:
    """Binds the deployment. Its queue limits are huge so that overload gets the gate's 504, not Serve's 503."""
    deployment = serve.deployment(
        serve.ingress()(Api),
        name="api",
        max_ongoing_requests=100_000,
        max_queued_requests=100_000,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.2,
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
    )
    return deployment.bind(config, digest(token) if token else None)
