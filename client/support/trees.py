"""Nests of lists, tuples and dicts, as `grad` and `function` take and return them."""

import collections
from collections.abc import Container, Hashable, Iterator
from typing import Any, NamedTuple


class Branch(NamedTuple):
    """A container without its leaves. A leaf's structure is None."""

    kind: Any
    keys: tuple[Hashable, ...]
    children: tuple["Branch | None", ...]
    default_factory: Any = None


def flatten(tree: Any, leaves: list[Any], whole: Container[int] = ()) -> Branch | None:
    """Adds the leaves to `leaves`, and returns the structure. Containers whose ids are in `whole` count as leaves."""
    if not isinstance(tree, (dict, list, tuple)) or id(tree) in whole:
        leaves.append(tree)
        return None
    if not isinstance(tree, dict):
        return Branch(type(tree), (), tuple([flatten(item, leaves, whole) for item in tree]))
    factory = tree.default_factory if isinstance(tree, collections.defaultdict) else None
    return Branch(type(tree), tuple(tree), tuple([flatten(item, leaves, whole) for item in tree.values()]), factory)


def unflatten(structure: Branch | None, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, children, default_factory = structure
    items = [unflatten(child, leaves) for child in children]
    if hasattr(kind, "keys"):
        mapping = kind()
        mapping.update(dict(zip(keys, items, strict=True)))
        if default_factory is not None:
            mapping.default_factory = default_factory
        return mapping
    return kind(*items) if hasattr(kind, "_fields") else kind(items)


def mutable_parts(tree: Any) -> list[Any]:
    """The lists and dicts, in an order that depends only on the structure."""
    if not isinstance(tree, (dict, list, tuple)):
        return []
    inner = [part for item in (tree.values() if isinstance(tree, dict) else tree) for part in mutable_parts(item)]
    return inner if isinstance(tree, tuple) else [tree, *inner]


def subclassed_parts(tree: Any) -> list[Any]:
    """The containers that are not plain lists, tuples or dicts."""
    if not isinstance(tree, (dict, list, tuple)):
        return []
    inner = [part for item in (tree.values() if isinstance(tree, dict) else tree) for part in subclassed_parts(item)]
    return inner if type(tree) in (dict, list, tuple) else [tree, *inner]


def attributes(part: Any) -> dict[str, Any]:
    """Those of a container, other than the ones that mirror a dict's items."""
    own = vars(part) if type(part).__dictoffset__ else {}
    return {name: value for name, value in own.items() if not (isinstance(part, dict) and name in part)}


def contents(part: Any) -> Any:
    """A shallow copy of a list or dict."""
    return dict(part) if isinstance(part, dict) else list(part)


def has_contents(part: Any, old: Any) -> bool:
    if isinstance(part, dict):
        return list(part) == list(old) and has_contents(part.values(), old.values())
    return list(map(id, part)) == list(map(id, old))


def refill(part: Any, new: Any) -> None:
    part.clear()
    (part.update if isinstance(part, dict) else part.extend)(new)
