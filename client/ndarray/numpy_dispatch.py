"""What NumPy's functions do when they meet a tensor: run on its worker if they can, and else on its download."""

import contextlib
import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from teletensor import array_api as xp
from teletensor.client.arrays.arguments import placed
from teletensor.client.arrays.outputs import written
from teletensor.client.ndarray import functions  # noqa: F401 - It fills the table.
from teletensor.client.ndarray.table import FUNCTIONS, allows_fallback
from teletensor.client.ndarray.ufunc_options import call_with_options
from teletensor.client.tensor import foreign
from teletensor.client.tensor.operand import Operand, apply_ufunc
from teletensor.client.tensor.results import sealed
from teletensor.client.tensor.ufuncs import FUNCTIONS as UFUNCS
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidTypeError, UnimplementedError

_NOT_GIVEN = inspect.signature(np.sum).parameters["keepdims"].default
# NumPy dispatches these by their `like` argument alone, and does not pass it on. Other callers give no `types`.
_TAKE_LIKE = {
    *(np.arange, np.empty, np.eye, np.fromfunction, np.full, np.identity, np.ones, np.tri, np.zeros),
    *(np.array, np.asanyarray, np.asarray, np.ascontiguousarray, np.asfortranarray, np.require),
    *(np.frombuffer, np.fromfile, np.fromiter, np.fromstring, np.genfromtxt, np.loadtxt),
}


def counterpart(function: Any) -> Callable[..., Any] | None:
    """What stands for a function on workers. Whoever holds one of SciPy's ufuncs has imported SciPy already."""
    if function in FUNCTIONS:
        return FUNCTIONS[function]
    name = getattr(function, "__name__", "")
    is_scipys = function is getattr(sys.modules.get("scipy.special"), name, None)
    return getattr(xp.special, name, None) if is_scipys else None


def array_function(
    self: Any, function: Any, types: Collection[type], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    ours = counterpart(function)
    for kind in types:
        ours = ours if kind is np.ndarray or issubclass(kind, Operand) else None
    if ours:
        try:
            if types and function in _TAKE_LIKE and not kwargs.get("device"):
                return _like(self, lambda: _on_worker(function, ours, args, kwargs))
            return _on_worker(function, ours, args, kwargs)
        except (UnimplementedError, InvalidTypeError) as error:
            # NumPy has more arguments and dtypes. If it refuses too, its error is the one that callers expect.
            if not allows_fallback(error):
                raise
    return on_downloads(function, args, kwargs)


def array_ufunc(self: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    for item in inputs:
        if type(item) is not type(self) and type(item) not in WEAK_TYPES:
            if foreign.needs_arrays(item):
                return on_downloads(getattr(ufunc, method), inputs, options)
            if foreign.wraps_arrays(item):
                return NotImplemented
    if method == "__call__" and not options and ufunc in UFUNCS:
        return apply_ufunc(ufunc, inputs, self.evaluator)
    if method != "__call__":
        # NumPy passes an input that was given by name twice, and `out` as a tuple.
        options = {name: value for name, value in options.items() if name not in ("array", "indices")}
        if len(options.get("out", ())) == 1:
            (options["out"],) = options["out"]
        return array_function(self, getattr(ufunc, method), (), inputs, options)
    if plain := ufunc if ufunc in UFUNCS else counterpart(ufunc):
        with contextlib.suppress(UnimplementedError, InvalidTypeError):
            return call_with_options(ufunc, plain, inputs, **options) if options else plain(*inputs)
    return on_downloads(ufunc, inputs, options)


def _like(model: Any, make: Callable[[], Any]) -> Any:
    """What `make` gives, on the device of the tensor that was passed as `like`."""
    device = getattr(model, "device", None)
    with placed(device):
        made = make()
    return xp.asarray(made, device=device) if isinstance(made, Operand) else made


def on_downloads(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Calls NumPy with the tensors' values. Any function may write to any argument, so what changed is sent back."""
    downloads = _Downloads()
    result = function(*map(downloads.enter, args), **{name: downloads.enter(item) for name, item in kwargs.items()})
    downloads.write_back()
    return downloads.leave(result)


class _Downloads:
    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Any, HostArray, bytes]] = {}

    def enter(self, value: Any) -> Any:
        """An argument, with arrays in place of the tensors in it."""
        if isinstance(value, Operand):
            if id(value) not in self._by_id:
                array = np.array(value)
                self._by_id[id(value)] = value, array, array.tobytes()
            return self._by_id[id(value)][1]
        kind = next((kind for kind in (list, tuple, deque) if isinstance(value, kind)), None)
        return value if kind is None else kind(map(self.enter, value))

    def write_back(self) -> None:
        for tensor, array, before in self._by_id.values():
            if array.tobytes() != before:
                tensor[...] = array

    def leave(self, result: Any) -> Any:
        """A result, with tensors in place of their downloads."""
        if type(result) in (list, tuple):
            return type(result)(map(self.leave, result))
        for tensor, array, _ in self._by_id.values() if isinstance(result, np.ndarray) else ():
            if result is array:
                return tensor
            if np.may_share_memory(result, array):
                result.flags.writeable = False  # A write through this view would never reach the tensor.
        return result


def _on_worker(function: Any, ours: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if kwargs:
        kwargs = {name: value for name, value in kwargs.items() if value is not _NOT_GIVEN}
        if not args and (first := _parameters_of(function)[:1]) and first[0] in kwargs:
            args = [kwargs.pop(first[0])]
    names = _keywords_for(function, ours, len(args), tuple(kwargs))
    for value in args:
        names = None if value is _NOT_GIVEN else names
    if names is None:
        raise UnimplementedError(f"{function.__name__} does not take these arguments on a worker.")
    if not (names or kwargs):
        return sealed(ours(*args), *args)
    kept = len(args) - len(names)
    keywords = dict(zip(names, args[kept:], strict=True), **kwargs)
    out = keywords.pop("out") if "out" in keywords and "out" not in _parameters_of(ours) else None
    return written(out, sealed(ours(*args[:kept], **keywords), *args, *kwargs.values()))


@functools.cache
def _parameters_of(function: Any) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(function).parameters)
    except ValueError:  # Some of NumPy's functions have no signature.
        return ()


@functools.lru_cache(maxsize=1024)
def _keywords_for(function: Any, ours: Any, count: int, keywords: tuple[str, ...]) -> tuple[str, ...] | None:
    """NumPy's names for the last positional arguments, which ours takes by keyword. None if ours lacks any argument."""
    try:
        signature = inspect.signature(ours)
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        positions = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
        kept = count if inspect.Parameter.VAR_POSITIONAL in kinds else min(count, positions)
        names = tuple(inspect.signature(function).parameters)[kept:count] if kept < count else ()
        signature.bind(*range(kept), **dict.fromkeys({*names, *keywords} - {"out"}))
    except (TypeError, ValueError):  # Some of NumPy's functions have no signature.
        return None
    return names if kept + len(names) == count else None
