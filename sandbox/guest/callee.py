"""The repair's side of a Python test that runs apart from it. It holds no test, and has no way to report."""

from __future__ import annotations

import builtins
import marshal
import os
from types import CodeType
from typing import Any, NoReturn

from . import evidence, interpreter, plain


class Callee:
    """Serves the tester's requests to the repair. Each public method answers the request of that name."""

    def __init__(self, job: dict[str, Any], code: CodeType, tracer: evidence.Tracer) -> None:
        self._job, self._code, self._tracer = job, code, tracer
        self._objects: list[Any] = []
        self.namespace: dict[str, Any] | None = None

    def load(self) -> Any:
        """Runs a fresh copy of the task's module, and returns the values that the tests take from it."""
        if self.namespace is not None:
            self._objects.clear()
            interpreter.unload(self._job["module"])
        namespace, prelude = interpreter.new_module(self._job["module"], self._code.co_filename, self._job["prelude"])
        self.namespace = namespace
        self._tracer.start()
        interpreter.execute(prelude, "<case prelude>", namespace)
        exec(self._code, namespace)
        return self._encode({name: namespace[name] for name in self._job["names"] if name in namespace})

    def call(self, number: int, encoded: Any) -> Any:
        """Returns the result and, if the call changed its arguments, what each container in them now holds."""
        arguments, options = given = plain.decode(encoded, self._objects.__getitem__)
        containers, before = plain.containers(given), marshal.dumps(encoded, 2)
        result = self._encode(self._objects[number](*arguments, **options))
        if len(containers) == 1 or marshal.dumps(self._encode(given), 2) == before:  # `options` is a container too.
            return result, None
        known = {id(each): place for place, each in enumerate(containers)}
        contents = [list(each.items() if isinstance(each, dict) else each) for each in containers]
        return result, plain.encode(contents, self._refer, known)

    def apply(self, builtin: str, number: int) -> Any:
        """Applies `iter`, `next` or `bool` to one of the repair's objects."""
        return self._encode(getattr(builtins, builtin)(self._objects[number]))

    def covered(self) -> Any:
        return self._encode(self._tracer.stop())

    def _encode(self, value: Any) -> Any:
        return plain.encode(value, self._refer)

    def _refer(self, value: Any) -> tuple[int, str]:
        self._objects.append(value)
        return len(self._objects) - 1, type(value).__name__


def serve(job: dict[str, Any], channel: plain.Channel, tracer: evidence.Tracer) -> NoReturn:
    pid, get_pid, exit_now = os.getpid(), os.getpid, os._exit
    try:
        callee = Callee(job, interpreter.load_entry(job), tracer)
    except interpreter.BUILD_ERRORS as error:
        channel.receive()
        channel.send(("build_error", evidence.describe(error)))
        exit_now(1)
    while True:
        method, arguments = channel.receive()
        try:
            answer = "returned", getattr(callee, method)(*arguments)
        except BaseException as error:
            if isinstance(error, MemoryError) and callee.namespace:
                callee.namespace.clear()  # It may hold what exhausted the memory.
            answer = "raised", _describe(error)
        if get_pid() != pid:  # A child that the repair forked must not answer.
            exit_now(1)
        channel.send(answer)


def _describe(error: BaseException) -> tuple[str, Any, str, Any]:
    """The nearest built-in class, arguments for it, the message and the frames."""
    base = next(kind for kind in type(error).__mro__ if getattr(builtins, kind.__name__, None) is kind)
    message = evidence.describe(error)
    arguments = error.args if plain.is_plain(error.args) else (message.partition(": ")[2],)
    return base.__name__, arguments, message, evidence.frames(error)
