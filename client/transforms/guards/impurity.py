"""Finds out whether a trace took in something that is different each time: a random draw, the time, an iterator."""

import gc
import io
import itertools
import operator
import pickle
import queue
import random
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from teletensor.client.tensor.interpreter import is_tracing
from teletensor.client.transforms.guards.kinds import is_library, package_of
from teletensor.client.transforms.guards.lookups import inherited
from teletensor.client.transforms.guards.reach import Place, Reach

T = TypeVar("T")

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence)
_CLOCKS = frozenset(
    {
        *(name + unit for name in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")),
        *("datetime.now", "datetime.today", "datetime.utcnow", "date.today", "gmtime", "localtime"),
    }
)
_INPUTS = frozenset({"input", "open"})
_WATCHED_MODULES = frozenset(
    {"datetime", "numpy.random", "os", "pathlib", "posix", "random", "secrets", "time", "uuid"}
)
_READERS = re.compile(r"(load|read|fromfile|genfromtxt|open)\w*$")  # Libraries' functions, by name.
_HOUSEKEEPING = frozenset({"_frozen_importlib", "importlib", "linecache", "logging"})  # Their files are no input.
_DRAW = "draws from {} on the client. To draw on the worker, use teletensor.array_api.random"
_PASS = "Do that outside, and pass the value as a NumPy array or scalar"


class Impurity:
    """Make it before a trace, and run the trace through `watch`."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._modules = {module for place in reach.places if (module := _module_of(place.value))}
        self._states = [(cause, read, read()) for cause, read in self._sources()]
        self._called: str | None = None

    def watch(self, function: Callable[[], T]) -> T:
        """Clocks and the system's entropy have no state to compare, so calls of them are caught in the act."""
        may_read = any(_READERS.search(place.path) for place in self._reach.places if callable(place.value))
        if self._modules.isdisjoint(_WATCHED_MODULES) and _INPUTS.isdisjoint(self._reach.builtins) and not may_read:
            return function()
        if sys.getprofile() is not None:  # The hook is a profiler's, so any clock that the code names counts as read.
            for place in self._reach.places:
                if _is_clock(place.value):
                    self._called = f"calls {place.path}(). {_PASS}"
            return function()
        try:
            sys.setprofile(self._note_call)
            return function()
        finally:
            sys.setprofile(None)

    def cause(self) -> str | None:
        """What the function did that a replay could not, with the remedy."""
        return self._called or next((cause for cause, read, state in self._states if read() != state), None)

    def _sources(self) -> Iterator[tuple[str, Callable[[], object]]]:
        """For each thing that the function may use up, a function that reads how far that has got."""
        packages = set(map(package_of, self._modules))
        if "numpy.random" in self._modules or not packages.isdisjoint({"pandas", "scipy", "sklearn"}):
            yield _DRAW.format("np.random"), lambda: pickle.dumps(np.random.get_state(legacy=False))
        if "torch" in packages and (torch := sys.modules.get("torch")):
            yield _DRAW.format("torch's generator"), lambda: torch.get_rng_state().numpy().tobytes()
        for place in self._reach.places:
            if read := _state_reader(place):
                is_random = issubclass(type(place.value), (*_GENERATORS, random.Random))
                yield _DRAW.format(f"`{place.path}`") if is_random else f"takes from `{place.path}`. {_PASS}", read

    def _note_call(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event != "c_call" or not is_tracing():
            return
        name, caller, called = function.__name__, frame, None
        if name == "urandom" or (name == "seed" and _module_in(frame) == "random" and frame.f_locals.get("a") is None):
            while frame.f_back and is_library(module := _module_in(frame)) and package_of(module) != "teletensor":
                frame = frame.f_back
            if not is_library(_module_in(frame)):
                called = _DRAW.format("the system's entropy")
        elif function in (open, np.fromfile):
            while frame.f_back and is_library(module := _module_in(frame)) and package_of(module) not in _HOUSEKEEPING:
                frame = frame.f_back
            if not is_library(_module_in(frame)):
                called = f"opens a file at {frame.f_code.co_filename}:{frame.f_lineno}. {_PASS}"
        elif not is_library(_module_in(frame)) and (_is_clock(function) or function is input):
            called = f"calls {function.__qualname__}() at {frame.f_code.co_filename}:{frame.f_lineno}. {_PASS}"
        if called and not _is_collecting(caller):
            self._called = called


def _is_collecting(frame: types.FrameType | None) -> bool:
    """The garbage collector runs callbacks and finalizers in the middle of any function, and they are no part of it."""
    callbacks = [getattr(callback, "__code__", None) for callback in gc.callbacks]
    while frame is not None and frame.f_code is not Impurity.watch.__code__:
        if frame.f_code in callbacks or frame.f_code.co_name == "__del__":
            return True
        frame = frame.f_back
    return False


def _state_reader(place: Place) -> Callable[[], object] | None:
    value, kind = place.value, type(place.value)
    if issubclass(kind, _GENERATORS):
        return lambda: pickle.dumps(value)
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else lambda: random.Random.getstate(value)
    if kind is itertools.count:
        return lambda: repr(value)
    if issubclass(kind, queue.Queue | queue.SimpleQueue):
        return None if place.names.isdisjoint({"get", "get_nowait"}) else object
    advance = inherited(kind, "__next__", None)
    if advance is None or type(advance) is types.FunctionType or issubclass(kind, (io.IOBase, *weakref.ProxyTypes)):
        return None
    if hasattr(kind, "__length_hint__"):
        return lambda: operator.length_hint(value)
    # Such an iterator hides its position. A new object each time stands for a state that always changes.
    return object if place.is_named else None


def _is_clock(function: Any) -> bool:
    is_builtin = type(function) is types.BuiltinFunctionType
    return is_builtin and function.__module__ in ("time", None) and function.__qualname__ in _CLOCKS


def _module_in(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _module_of(value: Any) -> str:
    """The module that a value is, or that defines it, without private submodules."""
    kind = type(value)
    if kind is types.ModuleType:
        module = value.__name__
    elif issubclass(kind, type) or kind.__name__.endswith(("function", "function_or_method")):
        module = getattr(value, "__module__", None) or ""
    else:
        module = kind.__module__
    return "numpy.random" if str(module).startswith("numpy.random") else str(module)
