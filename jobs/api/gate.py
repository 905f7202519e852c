"""What every request passes before its route: the token, the bounds on size and load, and the parsing of JSON."""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import json
from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import urlsplit

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from repairgym.cluster import metrics
from repairgym.cluster.network import is_loopback
from repairgym.common.schema import explain
from repairgym.jobs.api.backend import RUN_NAME
from repairgym.jobs.api.config import ServiceConfig

TRY_AGAIN = 504
"""The only status that verl's client retries. It would count any other as a failed test."""
_PUBLIC_PATHS = ("/v1/ping", "/docs", "/openapi.json")


def digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def refusal(status: int, message: str) -> JSONResponse:
    headers = {TRY_AGAIN: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    return JSONResponse({"detail": message.encode(errors="replace").decode()}, status, headers)


class Gate:
    """ASGI middleware that refuses requests which lack the token, are too large or slow, or come in overload."""

    def __init__(self, app: ASGIApp, config: ServiceConfig, token_digest: bytes | None) -> None:
        self._app, self._config, self._token_digest = app, config, token_digest
        self._num_requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"] == "GET" and scope["path"] in _PUBLIC_PATHS):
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
            # Stops DNS rebinding: a web page can send a browser to loopback, but only under its own host name.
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
        """Wraps `receive` to refuse a body that stalls, or that gives no length and turns out too large."""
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


class ThreadedRoute(APIRoute):
    """Parses the body, an endpoint's parameter `request`, in a thread, so that a large one blocks no others."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, model = super().get_route_handler(), self.endpoint.__annotations__.get("request", BaseModel)

        class Parsed(Request):
            """A request whose JSON is the validated model, which FastAPI accepts as it stands."""

            async def json(self) -> Any:
                return await asyncio.to_thread(_parse, await self.body(), model)

        async def handler(request: Request) -> Response:
            return await handle(Parsed(request.scope, request.receive))

        return handler


def _parse(body: bytes, model: type[BaseModel]) -> BaseModel:
    try:
        data = json.loads(body)
        request = model.model_validate(data)
        json.dumps(data, ensure_ascii=False).encode()
        return request
    except UnicodeError:
        raise HTTPException(422, "the body is not UTF-8, or holds half of a surrogate pair") from None
    except ValidationError as error:
        raise HTTPException(422, explain(error).encode(errors="replace").decode()) from None
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f"the body is not valid JSON: {error}") from None
