"""What every request passes first: the token, and the bounds on bodies and on requests in progress."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from repairgym.cluster import metrics
from repairgym.cluster.nodes import is_loopback
from repairgym.jobs.api.backend import RUN_NAME
from repairgym.jobs.api.config import ServiceConfig

TRY_AGAIN = 504
"""The only status that verl's client retries. It would count any other as a failed test."""
_OPEN = ("/v1/ping", "/docs", "/openapi.json")


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def refusal(status: int, message: str) -> JSONResponse:
    headers = {TRY_AGAIN: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return JSONResponse({"detail": message.encode(errors="replace").decode()}, status, headers)


class Gate:
    def __init__(self, app: ASGIApp, config: ServiceConfig, token_digest: bytes | None) -> None:
        self._app, self._config, self._token_digest = app, config, token_digest
        self._num_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] == "GET" and scope["path"] in _OPEN):
            return await self._app(scope, receive, send)

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                metrics.count("requests", 1, run=RUN_NAME, status=str(message["status"]))
            await send(message)

        if refused := self._refuse(Headers(scope=scope)):
            return await refused(scope, receive, counted)
        self._num_requests += 1
        try:
            return await self._app(scope, self._bounded(receive), counted)
        finally:
            self._num_requests -= 1

    def _refuse(self, headers: Headers) -> JSONResponse | None:
        if self._token_digest is None:
            # A web page can send a browser to loopback, but only under a name of its own.
            if not is_loopback(_host_name(headers.get("host", ""))):
                return refusal(403, "without a token, this server answers only as localhost")
        elif not hmac.compare_digest(digest(_token(headers.get("authorization", ""))), self._token_digest):
            return refusal(401, "send the server's token, as `Authorization: Bearer TOKEN` or as the URL's password")
        if (length := headers.get("content-length", "")).isdecimal() and int(length) > self._config.max_body_mb * 2**20:
            return refusal(413, f"the body is larger than {self._config.max_body_mb:g} MB")
        if self._num_requests >= self._config.max_requests:
            return refusal(TRY_AGAIN, f"{self._num_requests} requests are in progress; try again")
        return None

    def _bounded(self, receive: Receive) -> Receive:
        """For a body that gives no length, or that stalls."""
        room = self._config.max_body_mb * 2**20
        deadline: float | None = asyncio.get_running_loop().time() + self._config.upload_seconds

        async def bounded() -> Message:
            nonlocal room, deadline
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                raise HTTPException(408, f"the body did not arrive within {self._config.upload_seconds:g} s") from None
            deadline = deadline if message.get("more_body") else None
            if (room := room - len(message.get("body", b""))) < 0:
                raise HTTPException(413, f"the body is larger than {self._config.max_body_mb:g} MB")
            return message

        return bounded


def _host_name(header: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""


def _token(header: str) -> str:
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2]
    return value.strip() if scheme.lower() == "bearer" else ""
