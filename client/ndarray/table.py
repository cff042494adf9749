"""The one table of NumPy's functions that run on workers. NumPy's dispatch and `teletensor.numpy` both read it.

An entry takes a leading part of NumPy's positional parameters, in NumPy's order, and each keyword that it shares with
NumPy means the same. One that lacks `out` has its result written there. A call that does not fit the entry is left to
NumPy, on downloads, and so is one for which the entry raises `UnimplementedError` or `InvalidTypeError`, unless
it does so in `calling_back`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.lib import stride_tricks

from teletensor.common.errors import InvalidTypeError, UnimplementedError

F = TypeVar("F", bound=Callable[..., Any])
Table: TypeAlias = dict[Any, Callable[..., Any]]

FUNCTIONS: Table = {}
# These make far more data than they take, so `teletensor.numpy` runs them on a worker even if no argument is a tensor.
CREATORS: set[Any] = set()

_NO_FALLBACK = "NumPy cannot start this call again on downloads, since that would run your code twice. Pass x.numpy()."


def implements(*functions: Any, creates: bool = False) -> Callable[[F], F]:
    """Enters the decorated function in the table, for each of NumPy's `functions`."""

    def enter(ours: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, ours))
        CREATORS.update(functions if creates else ())
        return ours

    return enter


@contextlib.contextmanager
def calling_back() -> Iterator[None]:
    """Surrounds all that an entry does from its first call of the user's code, which may have side effects."""
    try:
        yield
    except (UnimplementedError, InvalidTypeError) as error:
        if allows_fallback(error):
            error.add_note(_NO_FALLBACK)
        raise


def allows_fallback(error: Exception) -> bool:
    return _NO_FALLBACK not in getattr(error, "__notes__", ())


def dispatched_functions() -> dict[Any, str]:
    """NumPy's functions that ask their arguments how to run, each with its name below `numpy`."""
    modules = {"": np, "linalg.": np.linalg, "fft.": np.fft, "emath.": np.emath, "lib.stride_tricks.": stride_tricks}
    members = ((prefix + name, it) for prefix, module in modules.items() for name, it in vars(module).items())
    return {function: name for name, function in members if type(function) is type(np.sum)}
