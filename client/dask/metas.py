"""What stands for a tensor while Dask builds a graph.

Dask learns dtypes by calling each task's function on empty arrays, which it calls metas. Real tensors would cost ops,
whose failures would surface later, and would be lost with their worker. So a meta is a NumPy array in a wrapper.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from teletensor.client.dispatch.handles import Device
from teletensor.client.ndarray.numpy_dispatch import array_function
from teletensor.client.support import trees
from teletensor.common.errors import InvalidTypeError

# The device of the task that is running, if any.
TASK_DEVICE: ContextVar[Device | None] = ContextVar("teletensor_task_device", default=None)

NOT_PICKLABLE = (
    "An array of teletensor.dask lives in its session and cannot be pickled. If a Dask cluster is the default "
    "scheduler, compute with scheduler=teletensor.dask.get."
)

_MAKE_LIKE = (np.empty_like, np.full_like, np.ones_like, np.zeros_like)


@contextlib.contextmanager
def running_on(device: Device) -> Iterator[None]:
    token = TASK_DEVICE.set(device)
    try:
        with device.session.device(device):
            yield
    finally:
        TASK_DEVICE.reset(token)


def _on_value(convert: Callable[..., Any]) -> Callable[..., Any]:
    return lambda meta, *args: _wrapped(convert(meta.array[()], *args))


class TensorMeta(np.lib.mixins.NDArrayOperatorsMixin):
    """Dask also hands metas to tasks, to say which kind of array to make. There they give tensors."""

    __module__ = "teletensor"  # Dask shows this as the type of the chunks.
    __array_priority__ = 1.0

    def __init__(self, array: Any) -> None:
        self.array = np.asarray(array)

    @classmethod
    def of(cls, ndim: int, dtype: Any) -> "TensorMeta":
        return cls(np.zeros((0,) * ndim, dtype))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        member = getattr(self.array, name)
        return (lambda *args, **kwargs: _on_arrays(member, args, kwargs)) if callable(member) else _wrapped(member)

    def __getitem__(self, index: Any) -> Any:
        return _on_arrays(self.array.__getitem__, (index,), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        _on_arrays(self.array.__setitem__, (index, value), {})

    def __len__(self) -> int:
        return len(self.array)

    # Dask infers a dtype on arrays of one zero, from which a task may take a number, as in `np.array([block.max()])`.
    __bool__, __int__, __index__ = _on_value(bool), _on_value(int), _on_value(operator.index)
    __float__, __complex__, __round__ = _on_value(float), _on_value(complex), _on_value(round)

    def __repr__(self) -> str:
        return f"<TensorMeta {self.array.dtype}{list(self.array.shape)}>"

    def __reduce__(self) -> NoReturn:
        """Or a Dask cluster would accept the graph, and then wait for ever for tasks that it cannot hand out."""
        raise InvalidTypeError(NOT_PICKLABLE)

    def __copy__(self) -> "TensorMeta":
        return TensorMeta(self.array)

    def __deepcopy__(self, _: Any) -> "TensorMeta":
        return TensorMeta(self.array.copy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.array, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _on_arrays(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        device = TASK_DEVICE.get()
        is_like = not any(isinstance(leaf, TensorMeta) for leaf in _leaves((args, kwargs)))
        if device is None and is_like:  # Such an array is data for the graph, as the bins of `digitize` are.
            return function(*args, **kwargs)
        if device is None or not (is_like or function in _MAKE_LIKE):
            return _on_arrays(function, args, kwargs)
        model = device.session.put(self.array, device)
        args = args if is_like else (model, *args[1:])
        return array_function(model, function, (type(model),), args, kwargs)


def _leaves(tree: Any) -> list[Any]:
    trees.flatten(tree, leaves := list[Any]())
    return leaves


def _on_arrays(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    structure = trees.flatten((args, kwargs), leaves := list[Any]())
    args, kwargs = trees.unflatten(structure, (it.array if isinstance(it, TensorMeta) else it for it in leaves))
    structure = trees.flatten(function(*args, **kwargs), results := list[Any]())
    return trees.unflatten(structure, map(_wrapped, results))


def _wrapped(value: Any) -> Any:
    return TensorMeta(value) if isinstance(value, np.ndarray | np.generic) else value
