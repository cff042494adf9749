"""Whether the code on the stack has a handler for an exception. A wrong yes costs its caller only a round trip."""

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType

_BARE = "except:"


def caller_may_catch(kind: type) -> bool:
    """Any function on the stack counts if it names the class. So does a wider handler in the caller's own module.

    Wider handlers elsewhere belong to test runners, notebooks and servers, which only report what they catch.
    """
    frame: FrameType | None = sys._getframe(1)
    wider, module = _names_of(kind), None
    while frame is not None:
        if not str(frame.f_globals.get("__name__")).startswith(("teletensor.", "numpy.")):
            module = frame.f_globals if module is None else module
            if frame.f_globals is module and not wider.isdisjoint(_handled_by(frame.f_code)):
                return True
            if kind.__module__ != "builtins" and kind.__name__ in frame.f_code.co_names:
                return True
        frame = frame.f_back
    return False


@functools.cache
def _names_of(kind: type) -> frozenset[str]:
    return frozenset({_BARE, *(base.__name__ for base in kind.__mro__ if issubclass(base, BaseException))})


@functools.lru_cache(maxsize=1024)
def _handled_by(code: CodeType) -> frozenset[str]:
    """The names that a function with handlers uses, other than to call them, and whether it has a bare `except`."""
    if not code.co_exceptiontable:
        return frozenset()
    names = set()
    for first, second in itertools.pairwise(dis.get_instructions(code)):
        if (first.opname, second.opname) == ("PUSH_EXC_INFO", "POP_TOP"):
            names.add(_BARE)
        elif first.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not first.argrepr.count("NULL"):
            names.add(first.argval)
    return frozenset(names)
