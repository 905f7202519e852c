"""Finds and stops the processes of a Ray that we started, and says why one did not start."""

import contextlib
import re
import time

import psutil

MARK = "REPAIRGYM_NODE"
"""Every process of a node inherits this variable, so they are found even if their parent was killed."""
_COLOUR = re.compile(r"\x1b\[\d+m")
_TRACEBACK = re.compile(r"^(.*Traceback \(most recent call last\):|During handling of .*|The above exception .*)$")


def marked_processes(mark: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                found += [process, *process.children(recursive=True)]
    return list(dict.fromkeys(found))


def stop_processes(mark: str, grace_seconds: float) -> None:
    """Asks the marked processes to end, and then kills those that are left or that have started meanwhile."""
    processes: list[psutil.Process] = []
    for stop, seconds in ((psutil.Process.terminate, grace_seconds), (psutil.Process.kill, 5)):
        processes += marked_processes(mark)
        for process in processes:
            with contextlib.suppress(psutil.Error):
                stop(process)
        deadline = time.monotonic() + seconds
        while (processes := list(filter(_is_alive, processes))) and time.monotonic() < deadline:
            time.sleep(0.1)


def running_names(processes: list[psutil.Process]) -> set[str]:
    names = set()
    for process in filter(_is_alive, processes):
        with contextlib.suppress(psutil.Error):
            names.add(process.name())
    return names


def last_words(output: str) -> str:
    """The end of what Ray said, with the message of each traceback and none of its frames."""
    kept, is_in_traceback = [], False
    for line in filter(str.strip, _COLOUR.sub("", output).splitlines()):
        is_in_traceback = bool(_TRACEBACK.match(line)) or (is_in_traceback and line.startswith(" "))
        if not is_in_traceback:
            kept.append(line)
    return "\n".join(kept[-8:])


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
