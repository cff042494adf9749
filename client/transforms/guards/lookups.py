"""Ways from one object to another that run none of the program's code, as a property or `__missing__` would.

Each takes a holder, a key and the value for "not there", as `getattr` and `dict.get` do.
"""

import collections
import functools
import sys
import sysconfig
import threading
import types
from collections.abc import Callable
from typing import Any, TypeAlias

Lookup: TypeAlias = Callable[[Any, Any, Any], Any]

MISSING = object()
CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque, types.MappingProxyType)
# Their code is too large to search, and programs do not edit it. That of any other package counts as the program's.
LARGE_PACKAGES = frozenset(
    {
        *("IPython", "dask", "einops", "jax", "loguru", "matplotlib", "ml_dtypes", "numba", "numpy", "pandas"),
        *("pydantic", "rich", "scipy", "sklearn", "sympy", "tensorflow", "torch", "tqdm", "wandb", "xarray"),
    }
)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # CPython's Py_TPFLAGS.


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@functools.cache
def is_library(module: str | None) -> bool:
    package = package_of(module)
    if package in sys.stdlib_module_names:  # A program may have a `wave.py` of its own.
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(sysconfig.get_path("stdlib"))
    return package == "teletensor" or package in LARGE_PACKAGES


def is_library_class(kind: type) -> bool:
    if (
        kind.__module__ in ("abc", "builtins", "types")
        and kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    ):
        return vars(sys.modules[kind.__module__]).get(kind.__name__) is kind  # Others were made there for the program.
    return is_library(kind.__module__)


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
    except (LookupError, TypeError):
        return missing


class Contents(tuple[Any, ...]):
    """A container's items at one moment. Those of a mapping are its keys, and then its values."""

    __slots__ = ()


def contents(container: Any, base: Any, missing: Any) -> Contents:
    """`base` is the built-in class of the container."""
    if hasattr(base, "values"):
        return Contents((*base.keys(container), *base.values(container)))
    return Contents(base.__iter__(container))
