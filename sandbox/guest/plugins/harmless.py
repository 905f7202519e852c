"""Makes a call only as far as it can be seen to change nothing, which saves a fork. It suits Python 3.6."""

import dis
import sys
from collections import defaultdict
from itertools import islice
from types import CodeType, FrameType, MemberDescriptorType
from typing import Any, Callable, Dict, List, Optional

_STEPS = tuple(
    """LOAD_ STORE_FAST POP_ JUMP_FORWARD JUMP_IF_ RETURN_VALUE RETURN_CONST COMPARE_OP IS_OP CONTAINS_OP CALL PRECALL
    KW_NAMES PUSH_NULL RESUME COPY SWAP DUP_TOP ROT_ UNARY_ TO_BOOL NOP NOT_TAKEN BUILD_ EXTENDED_ARG
    BINARY_SUBSCR PUSH_EXC_INFO CHECK_EXC_MATCH RERAISE""".split()  # noqa: SIM905
)
"""The beginnings of the names of the instructions that neither store nor loop."""
_BUILTINS = frozenset("isinstance issubclass len hash id getattr hasattr callable".split())  # noqa: SIM905
_ABSTRACT_CHECKS = ("__instancecheck__", "__subclasscheck__")
_SUBSCRIPT = dis.opmap.get("BINARY_SUBSCR")
_MAX_REACHED = 50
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
            elif not _has_harmless_steps(frame.f_code) or _may_fill_a_default(frame):
                raise _Stopped
        elif event == "c_call" and frame.f_globals is not globals() and argument.__qualname__ not in _BUILTINS:
            raise _Stopped


def _has_harmless_steps(code: CodeType) -> bool:
    if code not in _is_harmless:
        names = [dis.opname[number] for number in code.co_code[::2] if number]
        # A handler of all errors would swallow ours, and go on unwatched.
        catches_all = names.count("PUSH_EXC_INFO") != names.count("CHECK_EXC_MATCH") or "BaseException" in code.co_names
        _is_harmless[code] = not catches_all and all(each.startswith(_STEPS) and "BACK" not in each for each in names)
    return _is_harmless[code]


def _may_fill_a_default(frame: FrameType) -> bool:
    """Whether it has a subscript, and its names lead to a `defaultdict`, which a mere look-up changes."""
    names = frame.f_code.co_names
    if _SUBSCRIPT is None or _SUBSCRIPT not in frame.f_code.co_code[::2]:
        return False
    reached: List[Any] = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in names)]
    for each in reached:
        kind = type(each)
        if issubclass(kind, defaultdict) or len(reached) > _MAX_REACHED:
            return True
        if kind is dict:
            reached.extend(islice(each.values(), 1))
        for owner in (each, *kind.__mro__[:-1]):
            members = _members(owner)
            for member in [members[name] for name in names if name in members]:
                if type(member) is MemberDescriptorType:
                    return True
                reached.append(member)
    return False


def _members(owner: object) -> Any:
    try:
        return object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return {}
