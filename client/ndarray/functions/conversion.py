"""Tensors from values that exist already: on the client, or in another dtype or order."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import Array, integer
from teletensor.client.arrays.calls import holds_operands
from teletensor.client.ndarray import originals
from teletensor.client.ndarray.orders import copied, is_in_order, order_letter, rebuilt
from teletensor.client.ndarray.table import FUNCTIONS, calling_back, implements
from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.values import is_python_value, on_host
from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray, as_dtype
from teletensor.common.errors import InvalidArgumentError, UnimplementedError
from teletensor.common.specs import MAX_RANK

_REQUIREMENTS = {
    **dict.fromkeys(("C", "C_CONTIGUOUS", "CONTIGUOUS"), "C"),
    **dict.fromkeys(("F", "F_CONTIGUOUS", "FORTRAN"), "F"),
    **{name: full[0] for full in ("ALIGNED", "WRITEABLE", "OWNDATA", "ENSUREARRAY") for name in (full, full[0])},
}


def native(dtype: Any) -> Any:
    """A dtype that tensors can have, or None for None."""
    if dtype is None:
        return None
    if (found := as_dtype(dtype)) != np.dtype(dtype):
        raise UnimplementedError(f"Tensors have the machine's byte order, unlike {np.dtype(dtype)}.")
    return found


def device_of(device: Any) -> Any:
    """NumPy's one device, "cpu", says nothing about where a tensor should be."""
    return None if device == "cpu" else device


@implements(np.asarray, creates=True)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None) -> Array:
    dtype, order, device = native(dtype), order_letter(order, "K"), device_of(device)
    if holds_operands(a):
        a = xp.asarray(a, dtype=dtype, device=device, copy=copy)
        return copied(a, "F" if order == "F" else "C")
    if not isinstance(a, Operand):
        if copy is False:
            raise UnimplementedError("A value on the client cannot reach a worker without a copy.")
        host = on_host(a, dtype)
        native(host.dtype)
        uploaded = rebuilt(host, order, lambda stored: xp.asarray(stored, device=device))
        if not copy and _is_shared(a, host, order):
            originals.watch(uploaded, host, a)
        return uploaded
    moved = xp.asarray(a, device=device)
    if copy or (dtype is not None and dtype != a.dtype) or not (order == "A" or is_in_order(moved, order)):
        moved = rebuilt(moved, order, lambda stored: xp.asarray(stored, dtype=dtype, device=device, copy=True))
    if copy is False and moved is not a:
        raise InvalidArgumentError(f"{a!r} cannot change its dtype, order or device without a copy.")
    return moved


@implements(np.asanyarray, creates=True)
def asanyarray(a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: bool | None = None) -> Array:
    if isinstance(a, np.ndarray) and type(a) is not np.ndarray:
        raise UnimplementedError(f"A tensor cannot be a {type(a).__name__}.")
    return asarray(a, dtype, order, device=device, copy=copy)


@implements(np.array, creates=True)
def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> Array:
    if (ndmin := integer(ndmin, "ndmin")) > MAX_RANK:
        raise InvalidArgumentError(f"A tensor has at most {MAX_RANK} dimensions, not {ndmin}.")
    return with_rank((asanyarray if subok else asarray)(object, dtype, order, copy=copy), ndmin)


@implements(np.ascontiguousarray, creates=True)
def ascontiguousarray(a: Any, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray, creates=True)
def asfortranarray(a: Any, dtype: Any = None) -> Array:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.asarray_chkfinite, creates=True)
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Array:
    a = asarray(a, dtype, order)
    if not xp.isfinite(a).all():  # It returns its argument, so no later op could carry the failure.
        raise InvalidArgumentError("The array must not contain infs or NaNs.")
    return a


@implements(np.require, creates=True)
def require(a: Any, dtype: Any = None, requirements: Iterable[str] | None = None) -> Array:
    wanted = {_REQUIREMENTS[name.upper()] for name in requirements or ()}
    if wanted >= {"C", "F"}:
        raise InvalidArgumentError("An array cannot be required to be in both order 'C' and order 'F'.")
    order = "C" if "C" in wanted else "F" if "F" in wanted else "A"
    x = (asarray if "E" in wanted else asanyarray)(a, dtype, order)
    is_lacking = x is a and not (isinstance(x, Remote) and all(a.flags[name] for name in wanted & {"W", "O"}))
    return copied(x, order) if is_lacking and wanted & {"W", "O"} else x


@implements(np.from_dlpack)
def from_dlpack(x: Array, /, *, device: Any = None, copy: bool | None = None) -> Array:
    return asarray(x, device=device, copy=copy)[...]


@implements(np.copy, creates=True)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Array:
    return array(a, order=order, subok=subok)


@implements(np.astype)
def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    return (x if device_of(device) is None else xp.asarray(x, device=device)).astype(dtype, copy=copy)


def with_rank(x: Array, rank: int) -> Array:
    """`x` with at least that many axes. The new ones come first."""
    return x[(None,) * (rank - x.ndim) + (...,)] if rank > 0 and rank > x.ndim else x


def _is_shared(given: Any, host: HostArray, order: str) -> bool:
    """Whether NumPy's `asarray` may give the memory of `given`, of which `host` is the conversion."""
    keeps_order = host.flags.c_contiguous if order == "C" else order != "F" or host.flags.f_contiguous
    if is_python_value(given) or isinstance(given, np.generic) or not keeps_order:
        return False
    return not isinstance(given, np.ndarray) or host.dtype == given.dtype


def _uploading(read: Callable[..., Any]) -> Callable[..., Any]:
    """These read what only the client has. They may use it up, so a dtype that tensors lack stays on the client."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        with calling_back():
            found = read(*args, **kwargs)
        if type(found) is not np.ndarray or found.dtype not in dtypes.ALL:
            return found
        return asarray(found, copy=None if read is np.frombuffer else True)  # Only that one shares its memory.

    return entry


FUNCTIONS |= {
    read: _uploading(read)
    for read in (np.frombuffer, np.fromfile, np.fromiter, np.fromstring, np.genfromtxt, np.loadtxt)
}
