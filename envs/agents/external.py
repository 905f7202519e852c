"""The environment of an agent that has a loop of its own, and reaches the policy through a proxy.

The agent runs in a thread. Each of its requests becomes an observation, and the policy's next turn answers it. So the
one episode loop still samples, and the tokens are recorded exactly as for any other episode.
"""

import json
import queue
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from repairgym.common import InputError
from repairgym.common.user_code import import_object, running_user_code
from repairgym.envs.agents.agent import AgentEnv
from repairgym.envs.agents.argument_types import typed_arguments
from repairgym.envs.agents.proxy import ChatProxy, ChatRequest, ToolFunction
from repairgym.envs.agents.tool_calls import (
    ToolCall,
    answer_with_calls,
    describe_in_text,
    read_calls,
    text_before_calls,
)
from repairgym.envs.config import EnvConfig
from repairgym.envs.policy import TOOLS, Messages, Turn, estimate_tokens
from repairgym.tasks import Task

_SPARE_SECONDS, _EXIT_SECONDS = 120, 10


class ExternalAgentEnv(AgentEnv):
    """Runs `env.agent.external`, a function of a session and of the proxy's URL."""

    def __init__(self, config: EnvConfig, *, lenient: bool = False) -> None:
        super().__init__(config, lenient=lenient)
        self._name = f"the agent {self.settings.external}"
        if not callable(import_object(str(self.settings.external), "agent")):
            raise InputError(f"{self._name} must be a function of a session and a URL")
        self._uses = Counter(invalid=0)
        self._running: tuple[ChatProxy, threading.Thread] | None = None
        self._tools: dict[str, ToolFunction] = {}
        self._seen: Messages = []
        self._turns: Sequence[Turn] = ()

    def messages(self, task: Task) -> Messages:
        """The agent writes the real prompt, which is taken to be at least this long."""
        return [{"role": "user", "content": task.description}]

    def reset(self, task: Task, seed: int) -> Messages:
        super().reset(task, seed)
        proxy, outcome = ChatProxy(), Future[Any]()

        def work() -> None:
            try:
                outcome.set_result(import_object(str(self.settings.external), "agent")(self.session, proxy.url))
            except BaseException as error:
                outcome.set_exception(error)
            proxy.events.put(outcome)

        self._running = proxy, threading.Thread(target=work, daemon=True)
        self._running[1].start()
        request = self._next_request()
        if not isinstance(request, ChatRequest) or not request.messages:
            raise InputError(f"{self._name} sent no prompt to its URL on task {task.id}")
        self._tools = {tool.function.name: tool.function for tool in request.tools or ()}
        self._uses.update(dict.fromkeys(self._tools, 0))
        self._seen = request.conversation
        return self._first_prompt(request)

    def note_turns(self, turns: Sequence[Turn]) -> None:
        self._turns = turns

    def step(self, reply: str) -> Messages | None:
        assert self._running is not None
        answer = answer_with_calls(reply, self.settings.tool_format, self._tools)
        parameters = {name: list(tool.parameters.properties) for name, tool in self._tools.items()}
        found = read_calls(answer, self.settings.tool_format, parameters) if parameters else []
        calls = [self._typed(call) for call in found if call.problem is None]
        self._uses.update(call.name for call in calls if call.name in self._tools)
        content = text_before_calls(answer, self.settings.tool_format, parameters) if calls else answer
        self._running[0].answer(content, calls, self._usage(), was_cut_off=self._turns[-1].stop_reason == "length")
        request = self._next_request()
        self._note_changes()
        self._num_turns += 1
        if self.session.spent or not isinstance(request, ChatRequest):
            self.ending = self.session.spent or ("gave_up" if request is False else "done")
            return None
        if not (new := self._added(request.conversation, content)):
            self.ending = "history_rewritten"
            return None
        if self.settings.tool_format == "text":
            return [{"role": "user", "content": "\n\n".join(message["content"] for message in new)}]
        return new

    def close(self) -> None:
        if self._running is not None:
            (proxy, thread), self._running = self._running, None
            proxy.refuse_from_now_on()
            thread.join(_EXIT_SECONDS)
            proxy.close()
        super().close()

    @property
    def tool_schemas(self) -> list[dict[str, Any]]:
        return [{"type": "function", "function": tool.model_dump(exclude_unset=True)} for tool in self._tools.values()]

    def _next_request(self) -> object:
        """Waits for the agent's next request, or else returns what its function returned."""
        assert self._running is not None
        seconds = self.settings.max_seconds + _SPARE_SECONDS
        try:
            event = self._running[0].events.get(timeout=seconds)
        except queue.Empty:
            raise InputError(f"{self._name} made no request for {seconds:g} s on task {self.task.id}") from None
        with running_user_code(self._name, self.task.id):
            return event.result() if isinstance(event, Future) else event

    def _first_prompt(self, request: ChatRequest) -> Messages:
        *earlier, last = request.conversation
        if self.settings.tool_format != "text":
            schemas = [tool.model_dump(exclude_unset=True) for tool in request.tools or ()]
            return [{"role": TOOLS, "content": json.dumps(schemas)}, *earlier, last]
        tools = {name: (list(tool.parameters.properties), tool.description) for name, tool in self._tools.items()}
        return [*earlier, last | {"content": f"{last['content']}\n\n{describe_in_text(tools)}"} if tools else last]

    def _added(self, conversation: Messages, sent: str) -> Messages:
        """The messages after our reply, or none if the conversation does not go on from the last request.

        If the agent has dropped or changed the reply, the policy still sees it as it was sampled.
        """
        seen, self._seen = self._seen, conversation
        new = conversation[len(seen) :]
        echo = new.pop(0)["content"].strip() if new and new[0]["role"] == "assistant" else None
        self._uses["invalid"] += echo != sent.strip()
        goes_on = conversation[: len(seen)] == seen and all(message["role"] != "assistant" for message in new)
        return new if goes_on else []

    def _usage(self) -> tuple[int, int]:
        """The tokens of the last turn's whole prompt and of its reply. They are estimated if nobody counted them."""
        last = self._turns[-1]
        if last.action_ids:
            total = sum(len(turn.observation_ids) + len(turn.action_ids) for turn in self._turns)
            return total - len(last.action_ids), len(last.action_ids)
        return last.api_usage or (estimate_tokens(self._seen), estimate_tokens([{"content": last.text}]))

    def _typed(self, call: ToolCall) -> ToolCall:
        if call.name not in self._tools:
            return call
        return ToolCall(call.name, typed_arguments(call.arguments, self._tools[call.name].parameters.model_dump()))
