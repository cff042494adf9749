"""Guards: checks that the objects which a function reaches by name are still those that its trace captured.

A trace holds the tensors that it captured and the values of NumPy arrays, not the names that led to them. So those
names are found by a search before the trace, and looked up again on each call.
"""

import functools
import inspect
import itertools
import operator
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.variable import Variable
from teletensor.client.transforms.tracing import Trace
from teletensor.common.dtypes import HostArray

_MAX_LINKS = 50_000  # About 50 ms of searching, which starts with the nearest objects.
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_OWN_CODE = "teletensor."
_LIBRARIES = tuple(map(sysconfig.get_path, ["stdlib", "purelib", "platlib"]))
_PARTS = {
    types.CellType: ["cell_contents"],
    types.MethodType: ["__self__", "__func__"],
    functools.partial: ["func", "args", "keywords"],
    property: ["fget"],
}


class _Link(NamedTuple):
    """How to get one object from an earlier one."""

    holder: int
    get: Callable[[Any, Any], Any]
    key: Any


class Surroundings:
    """What `roots` lead to by names, attributes and items. `_objects` has the roots, and then one per link."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._objects = list(roots)
        self._links: dict[int, _Link] = {}
        for link, found in itertools.islice(self._search(), _MAX_LINKS):
            if type(found) not in _ATOMS:
                self._links[len(self._objects)] = link
                self._objects.append(found)

    def hold_tensor_of(self, trace: Trace) -> bool:
        return any(trace.owns(found.root.handle) for found in self._objects if type(found) is Tensor)

    def identities(self) -> set[int | None]:
        """The ids of the reachable tensors, variables and arrays."""
        return set(map(_identity, self._objects))

    def guard(self, trace: Trace) -> "Guard":
        used = {
            *map(id, trace.captures),
            *map(id, trace.resources),
            *(id(_owner(array)) for array in trace.arrays.values()),
        }
        ends = {number: self._objects[number] for number in self._links if _identity(self._objects[number]) in used}
        needed = set()
        for number in ends:
            while number in self._links and number not in needed:
                needed.add(number)
                number = self._links[number].holder
        owners = set(map(_identity, ends.values()))
        arrays = [array for array in trace.arrays.values() if id(_owner(array)) in owners]
        return Guard({number: self._links[number] for number in sorted(needed)}, ends, arrays)

    def _search(self) -> Iterator[tuple[_Link, Any]]:
        seen = set()
        for number, holder in enumerate(self._objects):  # The list grows during the loop.
            if id(holder) not in seen:
                seen.add(id(holder))
                for get, key in _references_of(holder):
                    yield _Link(number, get, key), _follow(get, holder, key)


class Guard:
    """Holds no reference to the objects on its paths, so that a trace is freed with its owner."""

    def __init__(self, links: dict[int, _Link], ends: dict[int, Any], arrays: list[HostArray]) -> None:
        self._links, self._ends = links, ends
        self._arrays = [(array, array.tobytes()) for array in arrays]

    def holds(self, roots: Sequence[Any]) -> bool:
        if not self._links:
            return True
        objects = dict(enumerate(roots))
        for number, (holder, get, key) in self._links.items():
            objects[number] = _follow(get, objects[holder], key)
        return all(objects[number] is end for number, end in self._ends.items()) and all(
            array.tobytes() == content for array, content in self._arrays
        )


def _references_of(holder: Any) -> Iterator[tuple[Callable[[Any, Any], Any], Any]]:
    """The references that lead out of an object.

    Following them runs none of the program's code, as a property or `__missing__` would.
    """
    kind = type(holder)
    if issubclass(kind, dict):
        yield from ((dict.get, key) for key in list(itertools.islice(dict.keys(holder), _MAX_LINKS)))
    if kind in (list, tuple) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        yield from ((operator.getitem, index) for index in range(len(holder)))
    elif kind is types.FunctionType:
        if not holder.__globals__.get("__name__", "").startswith(_OWN_CODE):
            yield from ((_global, name) for name in _names_in(holder.__code__))
        yield from ((getattr, name) for name in ("__closure__", "__defaults__", "__kwdefaults__", "__dict__"))
    elif kind in _PARTS:
        yield from ((getattr, name) for name in _PARTS[kind])
    elif issubclass(kind, type):
        # The methods of a library's class lead to all of that library.
        if not (getattr(sys.modules.get(holder.__module__), "__file__", None) or "").startswith(_LIBRARIES):
            yield from ((_attribute, name) for name in list(vars(holder)))
            yield getattr, "__bases__"
    elif not str(kind.__module__).startswith((_OWN_CODE, "numpy", "builtins")):
        slots = [slot for base in kind.__mro__ for slot in vars(base).values() if inspect.ismemberdescriptor(slot)]
        yield from ((_slot, slot) for slot in slots)
        yield object.__getattribute__, "__dict__"
        yield object.__getattribute__, "__class__"


def _follow(get: Callable[[Any, Any], Any], holder: Any, key: Any) -> Any:
    try:
        return get(holder, key)
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _global(function: Any, name: str) -> Any:
    return function.__globals__[name]


def _attribute(kind: type, name: str) -> Any:
    return vars(kind)[name]


def _slot(holder: Any, slot: Any) -> Any:
    return slot.__get__(holder)


def _names_in(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _identity(found: Any) -> int | None:
    """The id by which a trace knows a tensor, a variable or an array."""
    kind = type(found)
    if issubclass(kind, Variable):
        return id(found.resource_tensor.root.handle)
    return id(found.root) if kind is Tensor else id(_owner(found)) if issubclass(kind, np.ndarray) else None


def _owner(array: Any) -> Any:
    return array.base if isinstance(array.base, np.ndarray) else array
