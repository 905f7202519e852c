"""Reads a request's JSON in a thread, so that a large one does not hold up the others."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from repairgym.common.schema import explain


class ThreadedRoute(APIRoute):
    """For an endpoint whose body is its parameter `request`. FastAPI accepts the finished model as it stands."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle, model = super().get_route_handler(), self.endpoint.__annotations__.get("request", BaseModel)

        class Parsed(Request):
            async def json(self) -> Any:
                return await asyncio.to_thread(_parse, await self.body(), model)

        async def handler(request: Request) -> Response:
            return await handle(Parsed(request.scope, request.receive))

        return handler


def _parse(body: bytes, model: type[BaseModel]) -> BaseModel:
    try:
        request = model.model_validate(data := json.loads(body))
        json.dumps(data, ensure_ascii=False).encode()
        return request
    except UnicodeError:
        raise HTTPException(422, "the body is not UTF-8, or holds half of a surrogate pair") from None
    except ValidationError as error:
        raise HTTPException(422, explain(error).encode(errors="replace").decode()) from None
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f"the body is not valid JSON: {error}") from None
