"""An OpenAI-compatible address for one episode. Each request waits there until the episode loop answers it."""

import contextlib
import json
import queue
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from pydantic import BaseModel, JsonValue, ValidationError

from repairgym.common.schema import explain
from repairgym.envs.agents.tool_calls import ToolCall
from repairgym.envs.policy import Messages

MAX_RETRIES = 3


class TextPart(BaseModel):
    """One piece of a message's content. Only text is accepted."""

    text: str


class ChatMessage(BaseModel):
    """A message as a client sends it."""

    role: str
    content: str | list[TextPart] | None = None

    @property
    def normalised(self) -> dict[str, str]:
        """The role and the text. No content, an empty string and an empty list are all the same."""
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content or ())
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ToolParameters(BaseModel, extra="allow"):
    """The JSON schema of a tool's arguments."""

    properties: dict[str, dict[str, JsonValue]] = {}


class ToolFunction(BaseModel):
    """A tool that a client declares."""

    name: str
    description: str = ""
    parameters: ToolParameters = ToolParameters()


class DeclaredTool(BaseModel):
    """An entry of a request's `tools`."""

    type: str = "function"
    function: ToolFunction


class ChatRequest(BaseModel):
    """A request for a chat completion. Its model and sampling settings are ignored, since the recipe decides those."""

    messages: list[ChatMessage]
    tools: list[DeclaredTool] | None = None
    stream: bool | None = False

    @property
    def conversation(self) -> Messages:
        return [message.normalised for message in self.messages]


@dataclass(frozen=True)
class Completion:
    """The policy's reply, in the API's terms."""

    message: dict[str, Any]
    finish_reason: str
    usage: dict[str, int]


class ChatProxy:
    """Serves on loopback, under a path that cannot be guessed.

    A request that repeats the last one is a client's retry. It gets the same reply, so no reply is sampled that the
    agent never sees. After `MAX_RETRIES`, it counts as a new request.
    """

    def __init__(self) -> None:
        self.events: queue.SimpleQueue[ChatRequest | Future[Any]] = queue.SimpleQueue()
        """New requests. The proxy's owner may put in a future, to say that the client has finished."""
        self._lock, self._is_closed = threading.Lock(), False
        self._last: Messages | None = None
        self._num_retries, self._reply = 0, Future[Completion]()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self  # type: ignore[attr-defined]
        self.path = f"/{secrets.token_urlsafe(16)}/v1"
        self.url = f"http://127.0.0.1:{self._server.server_port}{self.path}"
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()

    def answer(self, content: str, calls: Sequence[ToolCall], usage: tuple[int, int], *, was_cut_off: bool) -> None:
        """Answers the request that is waiting. `usage` counts the tokens of its prompt and of the reply."""
        message: dict[str, Any] = {"role": "assistant", "content": content}
        for index, call in enumerate(calls):
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            own = {"index": index, "id": f"call_{len(self._last or ())}_{index}", "type": "function"}
            message.setdefault("tool_calls", []).append(own | {"function": function})
        ending = "tool_calls" if calls else "stop"
        counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "total_tokens": sum(usage)}
        self._reply.set_result(Completion(message, "length" if was_cut_off else ending, counts))

    def ask(self, request: ChatRequest) -> Completion:
        """Waits for the reply. Raises CancelledError if the episode is over."""
        with self._lock:
            if self._is_closed:
                raise CancelledError
            self._num_retries = self._num_retries + 1 if request.conversation == self._last else 0
            if not 0 < self._num_retries <= MAX_RETRIES:
                if self._last is not None and not self._reply.done():
                    raise ValueError("an episode's address takes one request at a time")
                self._last, self._reply = request.conversation, Future()
                self.events.put(request)
            reply = self._reply
        return reply.result()

    def refuse_from_now_on(self) -> None:
        with self._lock:
            self._is_closed = True
            self._reply.cancel()

    def close(self) -> None:
        self.refuse_from_now_on()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    """Refuses with statuses that clients do not retry."""

    def do_POST(self) -> None:
        proxy: ChatProxy = self.server.proxy  # type: ignore[attr-defined]
        if not secrets.compare_digest(self.path.encode(), f"{proxy.path}/chat/completions".encode()):
            return self._refuse(404, "an episode's address serves only /chat/completions")
        try:
            request = ChatRequest.model_validate_json(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            reply = proxy.ask(request)
        except CancelledError:
            return self._refuse(404, "the episode is over")
        except ValueError as error:
            return self._refuse(400, explain(error) if isinstance(error, ValidationError) else str(error))
        choice = {"index": 0, "finish_reason": reply.finish_reason}
        body: dict[str, Any] = {"id": secrets.token_hex(8), "created": 0, "model": "policy", "usage": reply.usage}
        if request.stream:
            body |= {"object": "chat.completion.chunk", "choices": [choice | {"delta": reply.message}]}
            return self._send(200, f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n", "text/event-stream")
        body |= {"object": "chat.completion", "choices": [choice | {"message": reply.message}]}
        return self._send(200, json.dumps(body))

    def log_message(self, *_: Any) -> None:
        pass

    def _refuse(self, status: int, message: str) -> None:
        self._send(status, json.dumps({"error": {"message": message}}))

    def _send(self, status: int, body: str, kind: str = "application/json") -> None:
        with contextlib.suppress(OSError):  # A client that has timed out gets this reply when it retries.
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())
