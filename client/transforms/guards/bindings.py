"""The names, attributes and items that a function binds to new scalars, as `self.total += loss` does.

A scalar never changes, so such a function changes its surroundings. The trace's changes are undone, and each call then
reads those places for its inputs and binds them to its results.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.tensor.scalars import is_scalar
from teletensor.client.transforms.guards import lookups
from teletensor.client.transforms.guards.accesses import Use
from teletensor.client.transforms.guards.lookups import MISSING, Lookup
from teletensor.client.transforms.guards.reach import Place, Reach
from teletensor.client.transforms.tracing import Trace

_STORES: dict[Lookup, Callable[[Any, Any, Any], None]] = {
    dict.get: lambda holder, key, value: holder.pop(key) if value is MISSING else holder.__setitem__(key, value),
    lookups.item: lambda holder, index, value: holder.__setitem__(index, value),
    lookups.slot: lambda holder, descriptor, value: descriptor.__set__(holder, value),
    lookups.cell: lambda function, number, value: setattr(function.__closure__[number], "cell_contents", value),
}


class Binding(NamedTuple):
    holder: Any
    lookup: Lookup
    key: Any

    def get(self) -> Any:
        return self.lookup(self.holder, self.key, MISSING)

    def set(self, value: Any) -> None:
        _STORES[self.lookup](self.holder, self.key, value)


class Rebinding(NamedTuple):
    binding: Binding
    old: Any
    new: Tensor
    path: str


def undo_rebindings(before: Reach, trace: Trace) -> list[Rebinding]:
    """Puts back what the trace has replaced with scalars of its own, except where the function only stores."""
    undone = []
    for binding, place in bindings_in(before):
        new = binding.get()
        is_traced = type(new) is Tensor and trace.owns(new.root.handle)
        if is_traced and place.uses != {Use.STORE} and is_scalar(new.resolved()):
            binding.set(place.value)
            undone.append(Rebinding(binding, place.value, new, place.path))
    return undone


def are_sole_references(rebindings: Sequence[Rebinding], reach: Reach) -> bool:
    """Whether no other place leads to the old scalars. A trace cannot tell two references to one tensor apart."""
    old = {id(it.old) for it in rebindings}
    rebound = places_of([it.binding for it in rebindings], reach)
    return not any(id(place.value) in old and place not in rebound for place in reach.places)


def places_of(bindings: Sequence[Binding], reach: Reach) -> set[Place]:
    wanted = {(id(binding.holder), binding.key) for binding in bindings}
    return {place for it, place in (bindings_in(reach) if wanted else ()) if (id(it.holder), it.key) in wanted}


def bindings_in(reach: Reach) -> Iterator[tuple[Binding, Place]]:
    """One binding comes twice if the code both names it and loops over its container."""
    for holder in reach.places:
        is_sequence = issubclass(type(holder.value), list | collections.deque)
        for (lookup, key), place in holder.links.items():
            if lookup is lookups.contents and (is_sequence or issubclass(type(holder.value), dict)):
                yield from _items_of(holder.value, place, is_sequence)
            elif lookup in _STORES and (is_sequence or lookup is not lookups.item):
                yield Binding(holder.value, lookup, key), place


def _items_of(container: Any, contents: Place, is_sequence: bool) -> Iterator[tuple[Binding, Place]]:
    count = len(contents.value) if is_sequence else len(contents.value) // 2
    for position, number in enumerate(range(len(contents.value) - count, len(contents.value))):
        # A plain value, such as the 0 that a total starts from, has no place of its own.
        place = contents.links.get((lookups.item, number)) or Place(contents.value[number], contents.path)
        lookup, key = (lookups.item, position) if is_sequence else (dict.get, contents.value[position])
        yield Binding(container, lookup, key), place
