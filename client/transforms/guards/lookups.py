"""Ways from one object to another that run none of the program's code, as a property or `__missing__` would.

Each takes a holder, a key and the value for "not there", as `getattr` and `dict.get` do.
"""

import collections
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

Lookup: TypeAlias = Callable[[Any, Any, Any], Any]

MISSING = object()
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)


def quickest(lookup: Lookup, key: Any, holder: Any) -> tuple[Lookup, Any]:
    """A lookup and key with the same result. `getattr` is faster, and serves where it runs no Python code."""
    kind, name = type(holder), {type_of: "__class__", namespace: "__dict__"}.get(lookup)
    if name is None or type(inherited(kind, "__getattribute__", None)) is not types.WrapperDescriptorType:
        return lookup, key
    is_builtin = type(inherited(kind, name, None)) in (types.GetSetDescriptorType, types.MemberDescriptorType)
    return (getattr, name) if is_builtin and kind not in weakref.ProxyTypes else (lookup, key)


def type_of(holder: Any, _: None, missing: Any) -> Any:
    return type(holder)


def namespace(holder: Any, _: None, missing: Any) -> Any:
    base: Any = threading.local if issubclass(type(holder), threading.local) else object
    try:
        return base.__getattribute__(holder, "__dict__")
    except (AttributeError, TypeError):
        return missing


def inherited(kind: type, name: str, missing: Any) -> Any:
    for base in kind.__mro__:
        if name in (members := base.__dict__):
            return members[name]
    return missing


def slot(holder: Any, descriptor: Any, missing: Any) -> Any:
    try:
        return descriptor.__get__(holder)
    except AttributeError:
        return missing


def cell(function: Any, number: int, missing: Any) -> Any:
    try:
        return function.__closure__[number].cell_contents
    except (IndexError, TypeError, ValueError):
        return missing


def imported(_: Any, name: str, missing: Any) -> Any:
    return sys.modules.get(name, missing)


def item(sequence: Any, index: Any, missing: Any) -> Any:
    try:
        return sequence[index]
    except (IndexError, TypeError):
        return missing


def result_of(holder: Any, function: Callable[[Any], Any], missing: Any) -> Any:
    try:
        return function(holder)
    except (LookupError, ReferenceError, RuntimeError, TypeError):
        return missing


def referent(proxy: Any) -> Any:
    return proxy.__reduce_ex__.__self__


class Contents(tuple[Any, ...]):
    """A container's items at one moment. Those of a mapping are its keys, and then its values."""

    __slots__ = ()


def contents(container: Any, base: Any, missing: Any) -> Contents:
    """`base` is the built-in class of the container."""
    if hasattr(base, "values"):
        return Contents((*base.keys(container), *base.values(container)))
    return Contents(base.__iter__(container))
