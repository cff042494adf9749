"""Repeats a `Reach`'s lookups, and compares what they give with what they gave.

A guard keeps no object of the program's alive, so that a trace is freed with its owner. Functions, methods and
containers count by what is in them: a lambda or a list that is built anew for each call is no change.
"""

import collections
import functools
import operator
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.variable import Variable
from teletensor.client.tensor.scalars import is_scalar
from teletensor.client.transforms.guards import lookups
from teletensor.client.transforms.guards.accesses import Use
from teletensor.client.transforms.guards.bindings import Binding, places_of
from teletensor.client.transforms.guards.kinds import (
    can_tally,
    goes_by_value,
    is_library_class,
    is_transparent,
    is_value,
)
from teletensor.client.transforms.guards.lookups import CONTAINERS, MISSING, Contents, Lookup
from teletensor.client.transforms.guards.reach import Place, Reach, item_path
from teletensor.client.transforms.tracing import Trace
from teletensor.common.dtypes import HostArray

# A test takes what a lookup gives, and what is expected. It is not called if the two are the same object.
Test: TypeAlias = tuple[Callable[[Any, Any], object], Any]
# The holder's number among the roots and the earlier results, a lookup, its key, and a test. A plain tuple is fastest.
_Check: TypeAlias = tuple[int, Lookup, Any, Callable[[Any, Any], object], Any]

MAX_COMPARED_BYTES = 32 << 20
_ALWAYS_COMPARED_BYTES = 256 << 10  # Comparing this much costs little beside a call.
_STRUCTURES = (
    *CONTAINERS,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    slice,
    np.void,
    *weakref.ProxyTypes,
)
_FAILED = object()


class _Checks:
    """One check for each link of a `Reach`, in an order in which holders come first."""

    def __init__(self, reach: Reach) -> None:
        self._checks: list[_Check] = []
        self._aliases: list[tuple[int, int]] = []  # Pairs of results that have to be one object.
        self._paths = [place.path for place in reach.roots]
        numbers = {place: number for number, place in enumerate(reach.roots)}
        holders = collections.deque(numbers)
        while holders:
            holder = holders.popleft()
            for (lookup, key), place in holder.links.items():
                test, expected = self._test_for(place, holder)
                if lookup is lookups.namespace and test is _has_type:
                    test = operator.is_not  # An object's namespace is always a dict, so this test need only pass.
                self._checks.append((numbers[holder], *lookups.quickest(lookup, key, holder.value), test, expected))
                if place not in numbers:
                    numbers[place] = len(self._paths)
                    holders.append(place)
                elif place.links and test is not operator.is_:
                    self._aliases.append((numbers[place], len(self._paths)))
                self._paths.append(place.path)
        self._numbers = {id(place.value): number for place, number in numbers.items()}

    def _failures(self, roots: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """The path of each change, and what was expected there."""
        found = list(roots)
        for holder, lookup, key, test, expected in self._checks:
            value = _FAILED if found[holder] is _FAILED else lookup(found[holder], key, MISSING)
            if value is not _FAILED and value is not expected and not test(value, expected):
                yield (expected.changed_in(value) if type(expected) is _Items else self._paths[len(found)]), expected
                # The other items of a container may have changed too.
                value = value if type(expected) is _Items and len(value) == expected.length else _FAILED
            found.append(value)
        for first, second in self._aliases:
            if found[first] is not found[second]:
                yield self._paths[first], None

    def _test_for(self, place: Place, holder: Place) -> Test:
        value, kind = place.value, type(place.value)
        if place.is_tally:
            return _is_tally, None
        if is_value(value):
            return _is_equal, value
        if kind is Contents:
            return _has_items, _Items(holder, value)
        if kind is Tensor:
            # A function that stores its intermediate results leaves tensors with no value behind.
            return self._tensor_test(place) if value.root.is_real else (_has_type, Tensor)
        if issubclass(kind, np.ndarray):
            return self._array_test(place)
        if issubclass(kind, type | types.ModuleType | types.CodeType | Variable):
            return operator.is_, value
        if kind is dict and "__name__" in value and "__builtins__" in value:  # A module's globals.
            return operator.is_, value
        if kind is types.BuiltinFunctionType:
            return (_is_same_method, value.__qualname__) if place.links else (operator.eq, value)
        if kind in _STRUCTURES or goes_by_value(value):
            return _has_type, kind
        return self._object_test(value)

    def _tensor_test(self, place: Place) -> Test:
        return operator.is_, place.value

    def _array_test(self, place: Place) -> Test:
        array = place.value
        if place.uses <= {Use.PASS, Use.STORE} or array.dtype == object:  # Its elements have checks of their own.
            return _has_spec, _spec_of(array)
        if array.nbytes > MAX_COMPARED_BYTES or (array.nbytes > _ALWAYS_COMPARED_BYTES and _is_frozen(array)):
            return _is_same_memory, (array,)
        return _has_content, (_spec_of(array), array.tobytes())

    def _object_test(self, value: Any) -> Test:
        if type(value).__weakrefoffset__:
            return _is_referent, weakref.ref(value)
        if is_library_class(type(value)):
            return operator.is_, value
        return _has_id, (type(value), id(value))  # If another takes that id, its attributes are still checked.


class Baseline(_Checks):
    """The state before a trace. A trace that changes what it reads cannot serve the next call."""

    def __init__(self, reach: Reach) -> None:
        self._reach = reach
        self._tallies = _tallies_of(reach)
        super().__init__(reach)

    def changes(self, roots: Sequence[Any]) -> list[tuple[str, Any]]:
        return list(self._failures(roots))

    def grown_tally(self, after: Reach) -> str | None:
        return next((path for path, size in _tallies_of(after).items() if self._tallies.get(path, size) != size), None)

    def _test_for(self, place: Place, holder: Place) -> Test:
        is_only_stored = place.uses == {Use.STORE} and not place.links
        return (_is_anything, None) if is_only_stored else super()._test_for(place, holder)

    def _object_test(self, value: Any) -> Test:
        if not is_transparent(value):
            return super()._object_test(value)
        return functools.partial(_is_new_and_alike, self._reach), value


class Guard(_Checks):
    """The state after a trace that left what it read as it was.

    Attributes:
        unchecked: The paths of the arrays that are too large to compare.
    """

    def __init__(self, reach: Reach, before: Reach, trace: Trace, bindings: Sequence[Binding]) -> None:
        self.unchecked: list[str] = []
        self._rebound = places_of(bindings, reach)
        self._captured = set(map(id, trace.captures))
        self._before: Reach | None = before
        self._taken = list(trace.arrays.values())
        # Memory that another library lends to NumPy, as a torch tensor does, is not found by the search.
        self._parts = [(it, it.tobytes()) for it in self._taken if _owner(it).base is not None and not _is_frozen(it)]
        super().__init__(reach)
        self._bindings = [binding._replace(holder=self._numbers[id(binding.holder)]) for binding in bindings]
        self._before, self._taken, self._rebound = None, [], set()

    def holds(self, roots: Sequence[Any]) -> bool:
        found = list(roots)
        for holder, lookup, key, test, expected in self._checks:
            value = lookup(found[holder], key, MISSING)
            if value is not expected and not test(value, expected):
                return False
            found.append(value)
        for first, second in self._aliases:
            if found[first] is not found[second]:
                return False
        return not self._parts or all(part.tobytes() == content for part, content in self._parts)

    def bindings(self, roots: Sequence[Any]) -> list[Binding]:
        """Where this call's rebound scalars are. Call it only if the guard holds."""
        if not self._bindings:
            return []
        found = list(roots)
        for holder, lookup, key, _, _ in self._checks:
            found.append(lookup(found[holder], key, MISSING))
        return [Binding(found[holder], lookup, key) for holder, lookup, key in self._bindings]

    def change(self, roots: Sequence[Any]) -> str:
        """What keeps it from holding."""
        return next((f"`{path}`" for path, _ in self._failures(roots)), "a NumPy array")

    def _tensor_test(self, place: Place) -> Test:
        if place not in self._rebound and (id(place.value.root) in self._captured or Use.STORE in place.uses):
            return operator.is_, place.value
        return _has_tensor_spec, _tensor_spec_of(place.value)

    def _array_test(self, place: Place) -> Test:
        array = place.value
        if array.nbytes <= _ALWAYS_COMPARED_BYTES or place.uses <= {Use.PASS, Use.STORE} or _is_frozen(array):
            return super()._array_test(place)
        parts = [part for part in self._taken if _owner(part) is _owner(array)]
        if parts and (array.nbytes > MAX_COMPARED_BYTES or place.uses <= {Use.PASS, Use.INDEX}):
            self._parts += [(part, part.tobytes()) for part in parts]
            return _is_same_memory, (array,)
        if array.nbytes > MAX_COMPARED_BYTES:
            self.unchecked.append(place.path)
        return super()._array_test(place)

    def _object_test(self, value: Any) -> Test:
        assert self._before is not None
        is_new = not self._before.includes(value)  # The function makes one on each call.
        return (_has_type, type(value)) if is_transparent(value) and is_new else super()._object_test(value)


class _Items:
    """The plain values in a container. Its other items have checks of their own."""

    def __init__(self, container: Place, contents: Contents) -> None:
        self.length = len(contents)
        self.positions = [number for number, value in enumerate(contents) if is_value(value)]
        self.values = [contents[number] for number in self.positions]
        self._container = Place({} if hasattr(type(container.value), "keys") else [], container.path)

    def changed_in(self, contents: Contents) -> str:
        pairs = zip(self.positions, self.values, strict=True) if len(contents) == self.length else ()
        changed = (number for number, value in pairs if not _is_equal(contents[number], value))
        return next((item_path(self._container, contents, number) for number in changed), self._container.path)


def identities(reach: Reach) -> set[int]:
    """The ids by which a trace knows the tensors and variables."""
    values = [place.value for place in reach.places]
    variables = {id(it.resource_tensor.root.handle) for it in values if issubclass(type(it), Variable)}
    return variables | {id(it.root) for it in values if type(it) is Tensor}


def _tallies_of(reach: Reach) -> dict[str, object]:
    tallies = (place for place in reach.places if place.is_tally)
    return {it.path: len(it.value) if isinstance(it.value, Collection) else it.value for it in tallies}


def _is_anything(value: Any, _: None) -> bool:
    return True


def _is_new_and_alike(reach: Reach, value: Any, expected: Any) -> bool:
    return type(value) is type(expected) and not reach.includes(value)


def _is_tally(value: Any, _: None) -> bool:
    return can_tally(value)


def _is_equal(value: Any, expected: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0 and True, and -0.0 from 0.0, and takes NaN for itself."""
    if type(value) is not type(expected):
        return False
    if isinstance(expected, np.generic):
        return bool(value.dtype == expected.dtype and value.tobytes() == expected.tobytes())
    return repr(value) == repr(expected) if isinstance(expected, float | complex) else bool(value == expected)


def _has_items(contents: Contents, expected: _Items) -> bool:
    if len(contents) != expected.length:
        return False
    values = contents if len(expected.positions) == len(contents) else [contents[at] for at in expected.positions]
    return all(map(operator.is_, values, expected.values)) or all(map(_is_equal, values, expected.values))


def _has_type(value: Any, kind: type) -> bool:
    return type(value) is kind


def _has_id(value: Any, expected: tuple[type, int]) -> bool:
    return (type(value), id(value)) == expected


def _is_referent(value: Any, reference: "weakref.ref[Any]") -> bool:
    return reference() is value and value is not None


def _is_same_method(value: Any, name: str) -> bool:
    return type(value) is types.BuiltinFunctionType and value.__qualname__ == name


def _tensor_spec_of(tensor: Tensor) -> object:
    return tensor.dtype, is_scalar(tensor.resolved()) or tensor.known_shape, tensor.device


def _has_tensor_spec(value: Any, expected: object) -> bool:
    return type(value) is Tensor and _tensor_spec_of(value) == expected


def _spec_of(array: HostArray) -> tuple[Any, ...]:
    return type(array), array.dtype, array.shape


def _has_spec(value: Any, expected: tuple[Any, ...]) -> bool:
    return type(value) is expected[0] and _spec_of(value) == expected


def _has_content(value: Any, expected: tuple[tuple[Any, ...], bytes]) -> bool:
    return _has_spec(value, expected[0]) and bool(value.tobytes() == expected[1])


def _is_same_memory(value: Any, expected: tuple[HostArray]) -> bool:
    (array,) = expected
    return value is array or (type(value) is type(array) and value.__array_interface__ == array.__array_interface__)


def _is_frozen(array: HostArray) -> bool:
    return not _owner(array).flags.writeable


def _owner(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
