"""Finds what a function can reach, by following the lookups in its code through the program's objects.

A lookup that starts at a global, a closure or `self` is followed exactly, so `self.rate` leaves out `self.log`.
A value *escapes* when the code does anything else with it, such as to pass it on or loop over it. Then all its items
count, and so does every lookup that starts at an unknown object. The result errs towards too much: it includes branches
that do not run.
"""

import array
import collections
import contextvars
import functools
import importlib.util
import operator
import os
import threading
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.transforms.guards import kinds, lookups
from teletensor.client.transforms.guards.accesses import Scope, Step, Use, Via, accesses_of
from teletensor.client.transforms.guards.lookups import (
    CONTAINERS,
    MISSING,
    Lookup,
)

Steps: TypeAlias = tuple[Step, ...]

MAX_PLACES = 50_000

_APPENDERS = frozenset({"add", "append", "appendleft", "extend", "extendleft"})
_ARRAY_METADATA = frozenset({"dtype", "itemsize", "nbytes", "ndim", "shape", "size"})
_SLOTS = (types.MemberDescriptorType, type(vars(Step)["via"]))  # The second is a named tuple's field.
# Python calls the other special methods whenever it sees fit. These would bring in all of a dataclass's fields.
_ON_REQUEST = frozenset(
    {"__copy__", "__deepcopy__", "__del__", "__eq__", "__getstate__", "__hash__", "__repr__", "__setstate__"}
)
_COUNT_OF_WRITES = operator.attrgetter("_version")  # Of a torch tensor.
_CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
_PARTS: dict[type, tuple[str, ...]] = {
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    slice: ("start", "stop", "step"),
    collections.defaultdict: ("default_factory",),
}
_CONTENT_GETTERS: dict[type, Any] = {
    array.array: bytes,
    bytearray: bytes,
    memoryview: bytes,
    np.void: np.void.tobytes,
    contextvars.ContextVar: contextvars.ContextVar.get,
    weakref.ref: weakref.ref.__call__,
}


class Place:
    """An object that the function can reach, or for a plain value or a tensor, one reference to it.

    Attributes:
        path: How a program would write the first way to it.
        names: The attributes that are looked up in it.
        is_named: Whether the code spells out a way to it, and it is not merely among something's contents.
    """

    __slots__ = ("has_escaped", "is_named", "links", "names", "path", "uses", "value")

    def __init__(self, value: Any, path: str) -> None:
        self.value, self.path = value, path
        self.links: dict[tuple[Lookup, Any], Place] = {}
        self.uses: set[Use] = set()
        self.names: set[str] = set()
        self.has_escaped = self.is_named = False

    @property
    def is_tally(self) -> bool:
        """Whether it is a counter or a log: the function adds to it, and never looks at it."""
        return Use.ADD_TO in self.uses and self.uses <= {Use.ADD_TO, Use.STORE} and kinds.can_tally(self.value)


class Reach:
    """What calling `roots[0]` with the other roots among its arguments can lead to.

    Attributes:
        is_complete: False if the search left something out, to stay within `MAX_PLACES`.
        builtins: The names of those that the code uses.
    """

    def __init__(self, roots: Sequence[Any], first_argument: Any) -> None:
        self.places: list[Place] = []
        self.builtins: set[str] = set()
        self.is_complete = True
        self._size = 0
        self._by_id: dict[int, Place] = {}
        self._pending: collections.deque[tuple[Place, Steps, Use]] = collections.deque()
        self._seen: set[tuple[Place, Steps, Use]] = set()
        self._entered: set[tuple[Place, Place | None]] = set()
        self._loose: dict[str | None, dict[tuple[Steps, Use], None]] = {}  # By first attribute; None for any object.
        self._escaped: dict[str | None, list[Place]] = collections.defaultdict(list)  # Likewise, by those they have.
        self.roots = [self._place(root, type(root).__name__) for root in roots]
        function, *arguments = self.roots
        owner = self._by_id.get(id(first_argument)) if type(function.value) is types.FunctionType else None
        self._call(function, owner)
        for argument in arguments:
            if argument is not owner or sum(other is owner for other in arguments) > 1:
                self._follow(argument)
        while self._pending and self._size < MAX_PLACES:
            self._advance(*self._pending.popleft())
        self.is_complete &= not self._pending

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for place in self.places:  # They form cycles, which would keep the program's tensors until a collection.
            place.links.clear()

    def includes(self, value: Any) -> bool:
        return id(value) in self._by_id

    def _place(self, value: Any, path: str) -> Place:
        if (place := self._by_id.get(id(value))) is None:
            self.places.append(place := Place(value, path))
            self._size += 1
            if not kinds.is_value(value) and not issubclass(type(value), Tensor | np.ndarray):
                self._by_id[id(value)] = place
        return place

    def _link(self, holder: Place, lookup: Lookup, key: Any, path: str | None = None) -> Place:
        if (place := holder.links.get((lookup, key))) is None:
            value = lookup(holder.value, key, MISSING)
            place = holder.links[lookup, key] = self._place(value, path or holder.path)
        return place

    def _follow(self, place: Place, steps: Steps = (), use: Use = Use.READ, is_named: bool = True) -> None:
        place.is_named |= is_named
        if (work := (place, steps, use)) not in self._seen:
            self._seen.add(work)
            self._pending.append(work)

    def _advance(self, place: Place, steps: Steps, use: Use) -> None:
        kind = type(place.value)
        if kind in weakref.ProxyTypes:
            self._follow(self._link(place, lookups.result_of, lookups.referent), steps, use)
            return
        if not steps:
            place.uses.add(use)
            if use is Use.COMPARE and not kinds.is_value(place.value):
                self._attribute(place, "__eq__", (), Use.READ)
            if use is not Use.STORE and not (use is Use.ADD_TO and kinds.can_tally(place.value)):
                self._escape(place)
            return
        (via, key), rest = steps[0], steps[1:]
        if via is Via.ATTRIBUTE and key in _APPENDERS and kind in kinds.TALLIES:
            place.uses.add(Use.ADD_TO)
            return
        place.uses.add(Use.PASS)
        if kinds.is_value(place.value) or kinds.is_ours(place.value):
            return
        if issubclass(kind, np.ndarray):
            self._array_step(place, via, key, rest, use)
        elif via is Via.ANY_ATTRIBUTE:
            self._every_attribute(place)
        elif via in (Via.ATTRIBUTE, Via.OPTIONAL_ATTRIBUTE):
            self._attribute(place, key, rest, use)
        else:
            self._item(place, via, key, rest, use)

    def _array_step(self, place: Place, via: Via, key: Any, rest: Steps, use: Use) -> None:
        if via is Via.LENGTH or (via is Via.ATTRIBUTE and key in _ARRAY_METADATA):
            return  # Those are always guarded.
        if via is Via.ITEM and use is not Use.STORE and type(place.value) is np.ndarray:
            self._follow(self._link(place, lookups.item, key, f"{place.path}[{key!r}]"), rest, use)
        else:
            self._follow(place)

    def _item(self, place: Place, via: Via, key: Any, rest: Steps, use: Use) -> None:
        kind, path = type(place.value), f"{place.path}[{key!r}]"
        method = lookups.inherited(kind, {Via.ITEM: "__getitem__", Via.GET: "get", Via.LENGTH: "__len__"}[via], None)
        if not issubclass(kind, CONTAINERS) or not kinds.is_builtin(method):
            if via is Via.GET:
                self._attribute(place, "get", (), Use.READ)
            else:
                self._follow(place)
                self._loosen(rest, use)
        elif via is Via.LENGTH:
            self._link(place, lookups.result_of, len, f"len({place.path})")
        elif issubclass(kind, dict):
            self._follow(found := self._link(place, dict.get, key, path), rest, use)
            if found.value is MISSING and use in (Use.READ, Use.INDEX, Use.COMPARE) and hasattr(kind, "__missing__"):
                self._follow(place)
                self._loosen(rest, use)
        elif kind is types.MappingProxyType:
            self._follow(place)
            self._loosen(rest, use)
        else:
            self._follow(self._link(place, lookups.item, key, path), rest, use)

    def _attribute(self, place: Place, name: str, rest: Steps, use: Use) -> None:
        value, path = place.value, f"{place.path}.{name}"
        place.names.add(name)
        if issubclass(type(value), type):
            self._member(self._link(place, lookups.inherited, name, path), place, name, rest, use)
            if not kinds.is_library_class(type(value)):
                self._follow(self._class_of(place), (Step(Via.ATTRIBUTE, name), *rest), use)
                self._follow(place)  # It is `self` to the methods of its metaclass.
                self._follow(self._class_of(place))
            return
        if name == "is_set" and type(value) is threading.Event:
            self._link(place, lookups.result_of, threading.Event.is_set, f"{path}()")
        if name in ("__class__", "__dict__"):
            self._follow(
                self._link(place, lookups.type_of if name == "__class__" else lookups.namespace, None), rest, use
            )
            return
        if type(value) is types.ModuleType:
            self._module_attribute(place, name, rest, use)
            return
        kind = self._class_of(place)
        own = self._link(place, lookups.namespace, None) if kinds.has_namespace(value) else None
        found = own and self._link(own, dict.get, name, path)
        if found:
            self._follow(found, rest, use)
        member = self._link(kind, lookups.inherited, name, path)
        if not found or found.value is MISSING or hasattr(type(member.value), "__set__"):
            self._member(member, place, name, rest, use)
        hooks = ["__setattr__" if use is Use.STORE and not rest else "__getattribute__"]
        if member.value is MISSING and (not found or found.value is MISSING):
            hooks.append("__getattr__")
        for hook in hooks:
            if kinds.is_custom(lookups.inherited(kind.value, hook, None), hook):
                self._member(self._link(kind, lookups.inherited, hook), place, hook, (), Use.READ)
                self._loosen((Step(Via.ATTRIBUTE, name), *rest), use)

    def _module_attribute(self, module: Place, name: str, rest: Steps, use: Use) -> None:
        members = self._link(module, lookups.namespace, None)
        if name in members.value or not kinds.is_library(
            module.value.__name__
        ):  # Libraries import their parts on demand.
            self._follow(self._link(members, dict.get, name, f"{module.path}.{name}"), rest, use)
            if name not in members.value and "__getattr__" in members.value:
                self._follow(self._link(members, dict.get, "__getattr__"))
                self._loosen(rest, use)

    def _member(self, member: Place, owner: Place, name: str, rest: Steps, use: Use) -> None:
        """Follows what `owner` gets from a class: a plain value, a slot, a method or a property."""
        kind, is_class = type(member.value), issubclass(type(owner.value), type)
        if not hasattr(kind, "__get__"):
            self._follow(member, rest, use)
        elif kind in _SLOTS and not is_class:
            self._follow(self._link(owner, lookups.slot, member.value, f"{owner.path}.{name}"), rest, use)
        else:
            if kind is classmethod:
                self._call(self._link(member, getattr, "__func__"), owner if is_class else self._class_of(owner))
            elif kind is staticmethod or is_class:
                self._follow(member)
            elif kind is property:
                self._call(self._link(member, getattr, "fset" if use is Use.STORE and not rest else "fget"), owner)
            else:
                self._call(member, owner)
            self._loosen(rest, use)

    def _class_of(self, place: Place) -> Place:
        return self._link(place, lookups.type_of, None, type(place.value).__name__)

    def _call(self, function: Place, owner: Place | None) -> None:
        """Follows a call whose first argument is `owner`, if that is known."""
        if (function, owner) in self._entered:
            return
        self._entered.add((function, owner))
        value = function.value
        if type(value) is types.FunctionType and not kinds.is_library(value.__globals__.get("__name__")):
            self._enter(function, owner)
        elif type(value) is types.MethodType and owner is None:
            bound = self._link(function, getattr, "__self__", function.path.rpartition(".")[0] or "self")
            self._call(self._link(function, getattr, "__func__"), bound)
        elif type(value) is not types.FunctionType and kinds.is_library_class(type(value)) and kinds.wraps(value):
            self._call(self._link(function, getattr, "__wrapped__"), owner)
        else:
            self._follow(function)
            if owner:
                self._follow(owner)

    def _enter(self, function: Place, owner: Place | None) -> None:
        code = self._link(function, getattr, "__code__").value
        for name in "__defaults__", "__kwdefaults__":
            if getattr(function.value, name):
                self._follow(self._link(function, getattr, name, f"{code.co_name}.{name}"))
        for scope, name, steps, use in accesses_of(code):
            if scope is Scope.GLOBAL:
                start = self._link(self._link(function, getattr, "__globals__"), dict.get, name, name)
                if start.value is MISSING:
                    self.builtins.add(name)
            elif scope is Scope.CLOSURE:
                start = self._link(function, lookups.cell, code.co_freevars.index(name), name)
            elif scope is Scope.IMPORT:
                module = _resolved(name, function.value.__globals__.get("__package__"))
                start = self._link(function, lookups.imported, module, module)
            elif scope is Scope.SELF and owner:
                start = owner
            else:
                self._loosen(steps, use)
                continue
            self._follow(start, steps, use)

    def _loosen(self, steps: Steps, use: Use) -> None:
        """Notes a lookup in an unknown object, which may be any that escapes."""
        while steps and steps[0].via in (Via.ITEM, Via.LENGTH):  # The items of what escapes escape too.
            steps = steps[1:]
        if steps:
            name = {Via.ATTRIBUTE: steps[0].key, Via.GET: "get"}.get(steps[0].via)
            if (steps, use) not in (known := self._loose.setdefault(name, {})):
                known[steps, use] = None
                for place in self._escaped[name]:
                    self._follow(place, steps, use)

    def _escape(self, place: Place) -> None:
        value, kind = place.value, type(place.value)
        if place.has_escaped or kinds.is_value(value):
            return
        place.has_escaped = True
        if any(it is kind or it is value for it in (operator.attrgetter, operator.methodcaller)):
            self._loosen((Step(Via.ANY_ATTRIBUTE),), Use.READ)
        if kind in (types.FunctionType, types.MethodType) or kinds.wraps(value):
            self._call(place, None)
        if (
            kinds.is_ours(value)
            or kind is types.MethodType
            or (issubclass(kind, type) and kinds.is_library_class(value))
        ):
            return
        if issubclass(kind, np.ndarray):
            if value.dtype == object:
                self._follow(self._link(place, lookups.result_of, np.ndarray.tolist), is_named=False)
            return
        self._escape_parts(place)
        if kind in CONTAINERS or kinds.is_builtin(value):
            return
        names = self._names_of(value)
        for name in (None, *names):
            self._escaped[name].append(place)
            for steps, use in self._loose.get(name, ()):
                self._follow(place, steps, use)
        self._special_methods(place)
        if kinds.goes_by_value(value):
            self._follow(place, (), Use.COMPARE)
        if kinds.has_unsearched_methods(kind):
            self._every_attribute(place, is_named=False)  # Code that is not searched reads them.

    def _escape_parts(self, place: Place) -> None:
        """Follows what an object of a built-in class holds, other than attributes."""
        value, kind = place.value, type(place.value)
        parts: list[Place] = []
        for base in kind.__mro__:
            parts += [self._link(place, getattr, name, f"{place.path}.{name}") for name in _PARTS.get(base, ())]
            if base in _CONTENT_GETTERS:
                parts.append(self._link(place, lookups.result_of, _CONTENT_GETTERS[base]))
        if (
            kind is types.FunctionType
            and kinds.is_library(value.__globals__.get("__name__"))
            and not kinds.wraps_numpy(value)
        ):
            names = enumerate(value.__code__.co_freevars)  # It may wrap a function of the program's, as `grad` does.
            parts += [self._link(place, lookups.cell, number, name) for number, name in names]
        if value is os.getenv:
            parts.append(self._link(self._link(place, getattr, "__globals__"), dict.get, "environ", "os.environ"))
        if kinds.package_of(kind.__module__) == "torch" and hasattr(kind, "_version"):
            parts.append(self._link(place, lookups.result_of, _COUNT_OF_WRITES))
        if kinds.package_of(kind.__module__) == "pandas" and hasattr(kind, "to_numpy"):
            parts.append(self._link(place, lookups.result_of, kind.to_numpy))
        if kinds.is_builtin(value) and not isinstance(
            owner := getattr(value, "__self__", None), types.ModuleType | None
        ):
            bound = self._link(place, getattr, "__self__", place.path.rpartition(".")[0])
            self._follow(bound, (Step(Via.ATTRIBUTE, value.__name__),) if type(owner) in kinds.TALLIES else ())
        if base_class := next((it for it in kind.__mro__ if it in (*CONTAINERS, collections.OrderedDict)), None):
            parts += self._items(place, base_class)
        for part in parts:
            self._follow(part, is_named=False)

    def _items(self, place: Place, base: Any) -> Iterable[Place]:
        """Those that are not plain values. The others are guarded together, as the container's contents."""
        if self._size + (length := base.__len__(place.value)) >= MAX_PLACES:
            self.is_complete = False  # The search goes on with the rest.
            return
        self._size += length
        contents = self._link(place, lookups.contents, base)
        for number, value in enumerate(contents.value):
            if not kinds.is_value(value):
                yield self._link(contents, lookups.item, number, item_path(place, contents.value, number))

    def _names_of(self, value: Any) -> Iterable[str]:
        classes = value.__mro__ if issubclass(type(value), type) else type(value).__mro__
        own = lookups.namespace(value, None, ()) if kinds.has_namespace(value) else ()
        return dict.fromkeys([*own, *(name for base in classes[:-1] for name in vars(base))])

    def _special_methods(self, place: Place) -> None:
        is_class = issubclass(type(place.value), type)
        for name in kinds.program_members(place.value):
            if name.startswith("__") and name not in _ON_REQUEST and (is_class or name not in _CONSTRUCTORS):
                member = lookups.inherited(place.value if is_class else type(place.value), name, None)
                if hasattr(type(member), "__get__") and callable(member):
                    self._follow(place, (Step(Via.ATTRIBUTE, name),))
        self._overridden_methods(place)

    def _overridden_methods(self, place: Place) -> None:
        """`super()` leads to those. It makes `self` escape, and its attribute is a lookup in an unknown object."""
        kind = place if issubclass(type(place.value), type) else self._class_of(place)
        for number, base in enumerate(kind.value.__mro__):
            if number and not kinds.is_library_class(base):
                self._follow(self._link(self._link(kind, getattr, "__mro__"), lookups.item, number, base.__name__))

    def _every_attribute(self, place: Place, is_named: bool = True) -> None:
        value = place.value
        if type(value) is types.ModuleType:
            names = [] if kinds.is_library(value.__name__) else list(vars(value))
        else:
            names = list(kinds.program_members(value))
            if kinds.has_namespace(value):
                self._follow(self._link(place, lookups.namespace, None, f"vars({place.path})"), is_named=False)
            if issubclass(type(value), CONTAINERS):
                self._follow(place, is_named=is_named)
        for name in names:
            if not name.startswith("__"):
                self._follow(place, (Step(Via.ATTRIBUTE, name),), is_named=is_named)


def item_path(container: Place, contents: Sequence[Any], number: int) -> str:
    if issubclass(type(container.value), dict | types.MappingProxyType):
        key = contents[number % (len(contents) // 2)]
        return f"{container.path}[{key!r:.40}]" if kinds.is_value(key) else container.path
    return f"{container.path}[{number}]"


def _resolved(module: str, package: str | None) -> str:
    try:
        return importlib.util.resolve_name(module, package)
    except ImportError:
        return module
