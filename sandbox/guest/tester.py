"""Runs Python tests in another process than the repair, so that it can neither read nor change them.

The repair's process is forked before the tests are read. Arguments and results cross as plain data, and every
comparison is made here.
"""

from __future__ import annotations

import builtins
import os
import signal
import sys
from typing import Any, NoReturn, Sequence

from . import callee, confinement, evidence, interpreter, plain

_MAX_DEPTH = 100


class Remote:
    """A proxy for the repair's object. It can be called, iterated and tested for truth, and equals only itself."""

    def __init__(self, repair: Repair, number: int, kind: str) -> None:
        self._repair, self._number, self._kind = repair, int(number), str(kind)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._repair.call(self._number, arguments, options)

    def __iter__(self) -> Any:
        return self._repair.fetch("apply", "iter", self._number)

    def __next__(self) -> Any:
        return self._repair.fetch("apply", "next", self._number)

    def __bool__(self) -> bool:
        return bool(self._repair.fetch("apply", "bool", self._number))

    def __repr__(self) -> str:
        return f"<a {self._kind} object>"


class Repair:
    """The tests' connection to the repair's process. Nothing that it sends is trusted."""

    def __init__(self, pid: int, channel: plain.Channel, reporter: evidence.Reporter) -> None:
        self._pid, self._channel, self._reporter = pid, channel, reporter
        self._has_built = self._has_nested_deeply = False
        self.raised: tuple[BaseException, str, Any] | None = None
        """Its last exception, with the message and frames that it had there."""

    def fetch(self, method: str, *arguments: Any) -> Any:
        return self._decode(self._request(method, *arguments))

    def call(self, number: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        try:
            encoded = plain.encode((arguments, options), self._refer)
        except RecursionError:
            if self._has_nested_deeply:  # Or a repair could get into the tests' process by making a list hold itself.
                raise
            self._request_shared_process()
        result, changed = self._request("call", number, encoded)
        if changed is not None:
            containers = plain.containers((arguments, options))
            for container, items in zip(containers, self._decode(changed, containers)):
                _refill(container, items)
        self._has_nested_deeply |= changed is not None and plain.is_deeper_than(_MAX_DEPTH, (arguments, options))
        return self._decode(result)

    def _request(self, method: str, *arguments: Any) -> Any:
        try:
            self._channel.send((method, arguments))
            outcome, content = self._channel.receive()
        except (EOFError, OSError, ValueError, TypeError):
            self._exit_like_repair()
        if outcome == "build_error" and not self._has_built:
            self._reporter.send(build_error=str(content))
            os._exit(1)
        self._has_built = True
        if outcome == "returned":
            return content
        name, own_arguments, message, frames = content
        kind = getattr(builtins, name)
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            self._exit_like_repair()
        error = kind.__new__(kind, *own_arguments)
        self.raised = error, str(message), frames
        raise error

    def _decode(self, encoded: Any, known: Sequence[Any] = ()) -> Any:
        value = plain.decode(encoded, lambda reference: Remote(self, *reference), known)
        self._has_nested_deeply |= plain.is_deeper_than(_MAX_DEPTH, value)
        return value

    def _refer(self, value: Any) -> int:
        if not isinstance(value, Remote):
            self._request_shared_process()
        return value._number

    def _request_shared_process(self) -> NoReturn:
        """Asks the host for a rerun in one process, since the test passes the repair an object such as a function."""
        self._reporter.send(signal="share")
        os._exit(0)

    def _exit_like_repair(self) -> NoReturn:
        """Ends this process as the repair's ended. It does not raise, since the test might catch the exception."""
        status = os.waitpid(self._pid, 0)[1]
        if os.WIFSIGNALED(status):
            if os.WTERMSIG(status) != signal.SIGKILL:
                signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
            os.kill(os.getpid(), os.WTERMSIG(status))
        os._exit(os.WEXITSTATUS(status))


def _refill(container: Any, items: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in items:
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def run(job: dict[str, Any], settings: dict[str, str]) -> int:
    """Forks the repair and runs the cases."""
    (requests, to_repair), (from_repair, answers) = os.pipe(), os.pipe()
    tracer = evidence.Tracer(bool(settings.pop("REPAIRGYM_COVERAGE", "")))
    confinement.set_dumpable(False)
    pid = os.fork()
    if pid == 0:
        for descriptor in (to_repair, from_repair, evidence.REPORT_FD, evidence.SECRET_FD):
            os.close(descriptor)
        confinement.set_dumpable(True)
        try:
            callee.serve(job, plain.Channel(requests, answers), tracer)
        except EOFError:  # The tests have ended.
            os._exit(0)
    os.close(requests)
    os.close(answers)
    key, tests = evidence.read_secret()
    reporter = evidence.Reporter(key)
    repair = Repair(pid, plain.Channel(from_repair, to_repair), reporter)
    sys.path[:] = filter(None, sys.path)  # The working directory holds the repair's files.
    interpreter.use_streams()
    for name, case in tests["cases"]:
        _run_case(name, case, tests, repair, reporter, tracer.is_wanted)
    return 0


def _run_case(
    name: str, case: str, tests: dict[str, Any], repair: Repair, reporter: evidence.Reporter, wants_coverage: bool
) -> None:
    comparisons = interpreter.Comparisons(probes=False)
    namespace = {"__name__": tests["module"], "__builtins__": builtins, "__honest__": comparisons.check}
    failure, message, frames = None, "", ()
    reporter.start(name)
    try:
        taken = dict(repair.fetch("load"))
        interpreter.execute(tests["prelude"], "<case prelude>", namespace)
        namespace.update({name: taken[name] for name in tests["unbound"] if name in taken and name not in namespace})
        namespace.update({name: taken.get(name) for name in tests["defined"]})
        interpreter.execute(tests["setup"], "<case setup>", namespace)
        interpreter.execute(case, "<case>", namespace)
    except BaseException as error:
        namespace.clear()
        failure, message = error, comparisons.explain(error)
        if repair.raised is not None and repair.raised[0] is error:
            _, message, frames = repair.raised
    covered = repair.fetch("covered") if wants_coverage else None
    reporter.finish(name, "passed" if failure is None else "failed", failure, message, frames, covered)
