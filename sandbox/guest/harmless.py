"""Makes a call only as far as it can be seen to change nothing, which saves a fork. It suits Python 3.6."""

import dis
import sys
from types import CodeType, FrameType
from typing import Any, Callable, Dict, Optional

_STEPS = tuple(
    """LOAD_ STORE_FAST POP_ JUMP_FORWARD JUMP_IF_ RETURN_VALUE RETURN_CONST COMPARE_OP IS_OP CONTAINS_OP CALL PRECALL
    KW_NAMES PUSH_NULL RESUME COPY SWAP DUP_TOP ROT_ UNARY_ TO_BOOL NOP NOT_TAKEN BUILD_ EXTENDED_ARG""".split()  # noqa: SIM905
)
"""The beginnings of the names of the instructions that neither store, loop, subscript nor catch."""
_BUILTINS = frozenset("isinstance issubclass len hash id getattr hasattr callable".split())  # noqa: SIM905
_ABSTRACT_CHECKS = ("__instancecheck__", "__subclasscheck__")
_is_harmless: Dict[CodeType, bool] = {}


class _Stopped(BaseException):
    """The call was about to run code that may change something."""


def answer_of(function: Callable[[Any, Any], object], first: object, second: object) -> Optional[bool]:
    """Whether an operator's function gives True, which an error does not. None if that cannot be found harmlessly."""
    if sys.getprofile() is not None:
        return None
    set_profile, watch = sys.setprofile, _Watch()
    set_profile(watch.on_event)
    try:
        answer = function(first, second)
    except _Stopped:
        return None
    except Exception:
        return False
    finally:
        set_profile(None)
    return answer if type(answer) is bool else None


class _Watch:
    """A profile function that stops a call, by raising an error, before it enters code that may change something."""

    def __init__(self) -> None:
        self._trusted: Optional[FrameType] = None

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._trusted is not None:
            if event == "return" and frame is self._trusted:
                self._trusted = None
        elif event == "call":
            if frame.f_code.co_name in _ABSTRACT_CHECKS and frame.f_globals.get("__name__") == "abc":
                self._trusted = frame  # It only fills its cache.
            elif not _has_harmless_steps(frame.f_code):
                raise _Stopped
        elif event == "c_call" and frame.f_globals is not globals() and argument.__qualname__ not in _BUILTINS:
            raise _Stopped


def _has_harmless_steps(code: CodeType) -> bool:
    if code not in _is_harmless:
        names = {dis.opname[number] for number in code.co_code[::2]} - {"CACHE"}
        _is_harmless[code] = all(name.startswith(_STEPS) and "BACKWARD" not in name for name in names)
    return _is_harmless[code]
