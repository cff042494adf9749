"""NumPy's functions, changed so that the arrays which they give are tensors.

With a tensor among its arguments, a call is what NumPy's own dispatch makes of it. Without one, a function that creates
an array runs on a worker. Any other runs here, where its data is, and an array that it returns is uploaded. So
`np.sqrt(2)` and `np.prod(x.shape)` cost no op, and stay NumPy's scalars.
"""

import array
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from teletensor.client.arrays.arguments import home_of
from teletensor.client.arrays.calls import holds_operands
from teletensor.client.arrays.conversion import asarray
from teletensor.client.dispatch.plans import Call
from teletensor.client.ndarray import originals
from teletensor.client.ndarray.numpy_dispatch import array_function, on_downloads
from teletensor.client.ndarray.orders import rebuilt
from teletensor.client.ndarray.table import CREATORS, FUNCTIONS
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.session import current_session
from teletensor.client.support import trees
from teletensor.client.tensor.foreign import wraps_arrays
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.ufuncs import CALLS
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes

_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")
_PLAIN = WEAK_TYPES | {Tensor, np.ndarray}
# These give views of their first argument, or of each. One of NumPy's arrays is uploaded if they run on a worker.
_VIEW_FIRST = {
    *(np.broadcast_to, np.expand_dims, np.flip, np.moveaxis, np.reshape, np.rollaxis, np.rot90, np.squeeze),
    *(np.swapaxes, np.transpose, np.array_split, np.split, np.hsplit, np.vsplit, np.dsplit, np.diagonal, np.unstack),
}
_VIEW_EACH = {np.broadcast_arrays, np.ix_, np.meshgrid}


def remote_function(function: Callable[..., Any]) -> Callable[..., Any]:
    creates, is_in_table = function in CREATORS, function in FUNCTIONS
    gives_views = function in _VIEW_FIRST or function in _VIEW_EACH

    @functools.wraps(function)
    def remote(*args: Any, **kwargs: Any) -> Any:
        given = (*args, *kwargs.values()) if kwargs else args
        tensor = _find_operand(given)
        # A function that is passed in, as to `piecewise`, may well give tensors.
        is_remote = is_in_table and (tensor is not None or creates or any(map(_is_function, given)))
        if not is_remote or kwargs.get("like") is not None or _has_other_arrays(given):
            keeps_byte_order = tensor is not None and any(map(_is_byte_swapped, given))
            result = on_downloads(function, args, kwargs) if keeps_byte_order else function(*args, **kwargs)
        else:
            if tensor is None:
                current_session()
            kwargs.pop("like", None)
            result = array_function(tensor, function, (), args, kwargs)
            if gives_views and kwargs.get("copy", function is np.meshgrid) is not True:
                _watch_views(result, args if function in _VIEW_EACH else itertools.cycle(args[:1]))
        return result if type(result) is Tensor else uploaded(result, given, tensor)

    return remote


def on_arrays(member: Any) -> Any:
    """For an assertion of `numpy.testing`, one that downloads the tensors in its arguments. That is not implicit."""
    if not getattr(member, "__name__", "").startswith("assert_"):
        return member

    @functools.wraps(member)
    def assertion(*args: Any, **kwargs: Any) -> Any:
        return call_on_arrays(member, *args, **kwargs)

    return assertion


def call_on_arrays(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function with NumPy's arrays and scalars in place of the tensors in its arguments."""
    leaves: list[Any] = []
    structure = trees.flatten((args, kwargs), leaves)
    args, kwargs = trees.unflatten(structure, (it.numpy()[()] if isinstance(it, Tensor) else it for it in leaves))
    return function(*args, **kwargs)


class RemoteUfunc:
    """Stands for a ufunc, which cannot be subclassed, and has its methods and attributes."""

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc
        self._call: Call | None = CALLS.get(ufunc)
        self.__doc__ = ufunc.__doc__
        for method in _METHODS:
            setattr(self, method, functools.partial(self._run, method))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._call and not kwargs and len(args) == self._ufunc.nin:  # The usual case skips NumPy's dispatch.
            first, last = args[0], args[-1]
            if type(first) is Tensor and (type(last) is Tensor or type(last) in WEAK_TYPES):
                return first.evaluator.apply(self._call, args)
        return self._run("__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ufunc, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ufunc

    def __eq__(self, other: object) -> bool:
        return self._ufunc is (other._ufunc if type(other) is RemoteUfunc else other)

    def __hash__(self) -> int:
        return hash(self._ufunc)

    def __repr__(self) -> str:
        return repr(self._ufunc)

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteUfunc, (self._ufunc,)

    def _run(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        operands = 1 if method != "__call__" and method != "outer" else self._ufunc.nin
        args = (*(asarray(it) if holds_operands(it) else it for it in args[:operands]), *args[operands:])
        result = getattr(self._ufunc, method)(*args, **kwargs)
        given = (*args, *kwargs.values())
        return result if type(result) is Tensor else uploaded(result, given, _find_operand(given))


def uploaded(result: Any, given: Sequence[Any] = (), beside: Operand | None = None) -> Any:
    """A function's result, with tensors for its arrays.

    An array stays as it is if tensors lack its dtype or byte order, or if a write to it should reach an argument.
    """
    if type(result) is np.ndarray:
        is_alias = any(np.may_share_memory(result, it) or result is it for it in _arrays_in(given))
        if is_alias or result.dtype not in dtypes.ALL:
            return result
        if beside is None:
            current_session()
        device = None if beside is None else home_of(beside)
        tensor = rebuilt(result, "K", lambda stored: asarray(stored, device=device))
        if given and _may_lend_memory(given[0]):
            originals.watch(tensor, result, given[0])
        return tensor
    if isinstance(result, list | tuple) and any(type(item) is np.ndarray for item in result):
        items = [uploaded(item, given, beside) for item in result]
        return type(result)(*items) if hasattr(result, "_fields") else type(result)(items)
    return result


def _may_lend_memory(item: Any) -> bool:
    """Whether it is another library's array, such as a `DataArray` or a PyTorch tensor, or a buffer."""
    is_foreign = hasattr(type(item), "__array__") and not isinstance(item, np.ndarray | np.generic | Operand)
    return is_foreign or isinstance(item, bytearray | memoryview | array.array)


def _watch_views(result: Any, arguments: Iterable[Any]) -> None:
    parts = result if isinstance(result, list | tuple) else [result]
    sources = {part.root: (part, it) for part, it in zip(parts, arguments, strict=False) if type(part) is Tensor}
    for part, source in sources.values():
        if type(source) is np.ndarray:
            originals.watch(part, source, source)


def _find_operand(given: Sequence[Any]) -> Operand | None:
    for item in given:
        if isinstance(item, Operand):
            return item
        if holds_operands(item):
            return _find_operand(item)
    return None


def _is_function(item: Any) -> bool:
    return any(map(_is_function, item[:1])) if type(item) is list else callable(item) and not isinstance(item, type)


def _has_other_arrays(given: Sequence[Any]) -> bool:
    """Whether an array is more than a tensor can be: a `DataArray`, a `Series`, a masked or a byte-swapped array."""
    for item in given:
        one_of_each = {type(part): part for part in item}.values() if type(item) in (list, tuple) else (item,)
        for part in one_of_each:
            if type(part) not in _PLAIN and (isinstance(part, np.ndarray) or wraps_arrays(part)):
                return True
            if _is_byte_swapped(part):
                return True
    return False


def _is_byte_swapped(item: Any) -> bool:
    """Many functions give their result the byte order of an argument, and tensors have only the machine's."""
    return type(item) is np.ndarray and not item.dtype.isnative


def _arrays_in(given: Sequence[Any]) -> Iterator[Any]:
    for item in given:
        yield from (part for part in (item if type(item) is tuple else (item,)) if isinstance(part, np.ndarray))
