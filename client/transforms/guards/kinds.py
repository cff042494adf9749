"""Tells the kinds of object apart that a search and a guard treat differently."""

import collections
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.variable import Variable
from teletensor.client.transforms.guards import lookups
from teletensor.client.transforms.guards.lookups import CONTAINERS, MISSING

# Their code is too large to search, and programs do not edit it. That of any other package counts as the program's.
_LARGE_PACKAGES = frozenset(
    {
        *("IPython", "dask", "einops", "jax", "loguru", "matplotlib", "ml_dtypes", "numba", "numpy", "pandas"),
        *("pydantic", "rich", "scipy", "sklearn", "sympy", "tensorflow", "torch", "tqdm", "wandb", "xarray"),
    }
)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # CPython's Py_TPFLAGS.
_VALUES = frozenset(
    {
        *(type(None), type(...), bool, int, float, complex, str, bytes, range, decimal.Decimal, fractions.Fraction),
        *(datetime.date, datetime.datetime, datetime.timedelta, pathlib.PosixPath, pathlib.WindowsPath),
    }
)
TALLIES = (int, float, complex, str, list, set, collections.deque)
_WRAPPING_MODULES = frozenset({"collections", "configparser", "os", "weakref", *_LARGE_PACKAGES})


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@functools.cache
def is_library(module: str | None) -> bool:
    package = package_of(module)
    if package in sys.stdlib_module_names:  # A program may have a `wave.py` of its own.
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(sysconfig.get_path("stdlib"))
    return package == "teletensor" or package in _LARGE_PACKAGES


def is_library_class(kind: type) -> bool:
    if (
        kind.__module__ in ("abc", "builtins", "types")
        and kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    ):
        return vars(sys.modules[kind.__module__]).get(kind.__name__) is kind  # Others were made there for the program.
    return is_library(kind.__module__)


def is_value(value: Any) -> bool:
    """Whether the type and equality tell all about it."""
    kind = type(value)
    return value is MISSING or kind in _VALUES or (issubclass(kind, np.generic | np.dtype) and kind is not np.void)


def can_tally(value: Any) -> bool:
    return value is MISSING or type(value) in TALLIES


def is_transparent(value: Any) -> bool:
    """Whether an object's attributes tell all about it, so that a new one with the same attributes is as good."""
    kind = type(value)
    is_plain = not is_library_class(kind) or issubclass(kind, (*CONTAINERS, types.SimpleNamespace))
    return is_plain and not issubclass(kind, enum.Enum | int | float | str | bytes | type)


def goes_by_value(value: Any) -> bool:
    """As a frozen dataclass or a named tuple does."""
    hasher: object = type(value).__hash__
    return hasher not in (None, object.__hash__) and is_transparent(value)


def program_members(value: Any) -> Iterable[str]:
    """The names in a class, or in an object's class, other than those of libraries' classes."""
    classes = value.__mro__ if issubclass(type(value), type) else type(value).__mro__
    return dict.fromkeys(name for base in classes if not is_library_class(base) for name in vars(base))


def is_ours(value: Any) -> bool:
    """A trace sees for itself what is done with those."""
    kind = type(value)
    return issubclass(kind, Tensor | Variable) or (package_of(kind.__module__) == "teletensor" and not wraps(value))


def has_namespace(value: Any) -> bool:
    return issubclass(type(lookups.namespace(value, None, None)), dict)


def wraps(value: Any) -> bool:
    return has_namespace(value) and "__wrapped__" in lookups.namespace(value, None, ())


def wraps_numpy(function: types.FunctionType) -> bool:
    return wraps(function) and package_of(function.__module__) == "numpy"


def is_builtin(function: Any) -> bool:
    return type(function) in (
        types.BuiltinFunctionType,
        types.MethodDescriptorType,
        types.MethodWrapperType,
        types.WrapperDescriptorType,
    )


def is_custom(hook: Any, name: str) -> bool:
    """Whether a class's `__getattr__` or the like is anything but a built-in class's own."""
    return hook is not None and not (is_builtin(hook) and hook.__name__ == name)


def has_unsearched_methods(kind: type) -> bool:
    """Whether a class keeps data for a library's methods, as `UserDict` or an estimator does, and a logger does not."""
    modules = {base.__module__ for base in kind.__mro__} - {"collections.abc"}
    return not _WRAPPING_MODULES.isdisjoint(map(package_of, modules))
