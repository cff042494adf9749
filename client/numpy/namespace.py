"""Gives a module all the public names of one of NumPy's. Each is looked up when it is first used."""

import importlib
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from teletensor.client.numpy.functions import RemoteUfunc, remote_function

# These give views of the program's own memory or files, which a tensor cannot be.
_LOCAL = frozenset({"frombuffer"})


class Mirror(NamedTuple):
    """A module's `__all__`, `__getattr__` and `__dir__`."""

    names: list[str]
    get: Callable[[str], Any]
    list_names: Callable[[], list[str]]


def _counterpart(value: Any) -> Any:
    if isinstance(value, np.ufunc):
        return RemoteUfunc(value)
    return remote_function(value) if inspect.isroutine(value) else value


def mirror(original: ModuleType, name: str, counterpart: Callable[[Any], Any] = _counterpart) -> Mirror:
    own = vars(sys.modules[name])
    names = getattr(original, "__all__", None) or [it for it in vars(original) if not it.startswith("_")]

    def get(attribute: str) -> Any:
        if attribute.startswith("__") and attribute not in names:
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        if attribute == "testing":  # It takes a while to import, so NumPy loads it late too.
            return importlib.import_module(f"{name}.testing")
        value = getattr(original, attribute)
        ours = value if attribute in _LOCAL else counterpart(value)
        if ours is not value and inspect.isfunction(ours):
            ours.__module__, ours.__qualname__ = name, attribute  # Where `pickle` will look for it.
        return own.setdefault(attribute, ours)

    return Mirror(list(names), get, lambda: sorted({*names, *own}))
