"""`repairgym report --watch`: serves the page on loopback, and reads the folders again when they have changed."""

import contextlib
import hashlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Sequence

import uvicorn
from fastapi import FastAPI, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, PlainTextResponse

from repairgym.common import InfrastructureError, InputError
from repairgym.jobs.console import say
from repairgym.jobs.report.page import encode_content, render_page
from repairgym.jobs.report.readers.sources import Source, open_sources, read_sources

_HOST = "127.0.0.1"
_REST_FACTOR = 4
"""After a reading, the next waits this many times as long as it took, which leaves the cores to the run."""
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class LiveContent:
    """The page's content, as of the latest reading that succeeded. Folders are read only when a browser asks."""

    def __init__(self, sources: Sequence[Source], max_samples: int) -> None:
        self._sources, self._max_samples, self._lock = sources, max_samples, threading.Lock()
        self._stamps: object = None
        self._next_reading = 0.0
        self.problem: str | None = None
        """Why the latest reading failed, if it did."""
        self._read()

    def current(self) -> tuple[str, str]:
        """Returns a version, which changes whenever the content does, and the content."""
        with self._lock:
            if (began := time.monotonic()) >= self._next_reading:
                try:
                    self._read()
                    self.problem = None
                except (InputError, InfrastructureError, OSError) as error:
                    self.problem = str(error)
                self._next_reading = began + (1 + _REST_FACTOR) * (time.monotonic() - began)
            return self._version, self._content

    def _read(self) -> None:
        if (stamps := [source.sync() for source in self._sources]) != self._stamps:
            self._content = encode_content(read_sources(self._sources, self._max_samples))
            self._version, self._stamps = hashlib.sha256(self._content.encode()).hexdigest()[:16], stamps


def build_app(live: LiveContent, secret: str) -> FastAPI:
    """Every path begins with the secret, since other users of the machine can reach its loopback too."""
    app = FastAPI(openapi_url=None)
    # Otherwise a web site could read the report, by pointing a name of its own at this machine.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=[_HOST, "localhost"])

    @app.get("/")
    def refusal() -> Response:
        return PlainTextResponse("Open the whole address that `repairgym report --watch` has printed.", 403)

    @app.get(f"/{secret}/")
    def page() -> Response:
        version, content = live.current()
        return HTMLResponse(render_page(content, version), headers=_HEADERS)

    @app.get(f"/{secret}/state")
    def state(response: Response) -> dict[str, str | None]:
        response.headers.update(_HEADERS)
        version, _ = live.current()
        return {"version": version, "problem": live.problem and live.problem.encode(errors="replace").decode()}

    @app.get(f"/{secret}/content")
    def content() -> Response:
        return PlainTextResponse(live.current()[1], headers=_HEADERS)

    return app


def watch(locations: Sequence[str], max_samples: int, port: int) -> None:
    """Serves the page until the command is interrupted."""
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on {_HOST}:{port}: {reason}; choose another --port") from None
    with listener, open_sources(locations) as sources:
        secret = secrets.token_urlsafe(16)
        app = build_app(LiveContent(sources, max_samples), secret)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)
        with contextlib.suppress(KeyboardInterrupt):
            say(f"Serving the report at http://{_HOST}:{listener.getsockname()[1]}/{secret}/ until you press Ctrl-C")
            uvicorn.Server(config).run([listener])
