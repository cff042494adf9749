"""One device's array namespace: torch's functions where they give NumPy's results, and NumPy's own for the rest."""

import functools
import inspect
import operator
import threading
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from teletensor.common.device_arrays import to_host
from teletensor.common.dtypes import DType
from teletensor.server.devices.numpy import NUMPY, draws
from teletensor.server.devices.pytorch import (
    convolution,
    creation,
    elementwise,
    indexing,
    kernels,
    linalg,
    manipulation,
    ordering,
    reductions,
    scatter,
    scientific,
)
from teletensor.server.devices.pytorch.arrays import Mirrored, TorchArray
from teletensor.server.devices.pytorch.faults import typed
from teletensor.server.devices.pytorch.transfers import Transfers

_MODULES = (creation, elementwise, indexing, linalg, manipulation, ordering, reductions, scatter, scientific)
_MAX_SCALARS = 4096
_MAX_HOST_SCALARS = 32  # Each that stays can keep the heap from reusing a large tensor's place beside it.


class _HostUse(threading.local):
    used_host = False  # Since the thread's current op began.


class TorchNamespace:
    # `server/devices/numpy/traits.py` says what these mean.
    cached_elements = 2**26
    convolutions = convolution
    own_kernels = kernels.OWN
    to_host = staticmethod(to_host)
    draw, in_parallel = staticmethod(draws.draw), staticmethod(draws.in_parallel)  # Both work on the host's arrays.

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.transfers = Transfers(device)
        self.host_use = _HostUse()
        self.native_halves = convolution.OP_TYPES if device.type == "cuda" else frozenset()
        most_scalars = _MAX_HOST_SCALARS if device.type == "cpu" else _MAX_SCALARS
        self._scalar = functools.lru_cache(most_scalars)(self._new_scalar)
        vars(self).update(self._bound(elementwise.UFUNCS))
        for module in _MODULES:
            vars(self).update(self._bound(_exports(module)))
        self.linalg = SimpleNamespace(**self._bound(linalg.STANDARD, "linalg."))
        self.fft = SimpleNamespace(**self._bound(scientific.TRANSFORMS, "fft."))

    def __getattr__(self, name: str) -> Any:
        """Falls back to NumPy on the host, so that any kernel which works with NumPy works here too."""
        found = getattr(NUMPY, name)
        return functools.partial(self._on_host, name) if callable(found) and not isinstance(found, type) else found

    def operand(self, value: Any) -> Any:
        """A read-only array on this device. Programs repeat their scalars, so those are uploaded once."""
        if isinstance(value, TorchArray):
            return value if value.xp is self else self.asarray(value)
        array = np.asarray(value)
        return self.asarray(array) if array.ndim else self._scalar(array.dtype, array.tobytes())

    def _new_scalar(self, dtype: DType, content: bytes) -> Mirrored:
        return Mirrored(self, np.ndarray((), dtype, content))

    def _bound(self, functions: Mapping[str, Callable[..., Any]], prefix: str = "") -> dict[str, Callable[..., Any]]:
        return {name: self._or_on_host(prefix + name, function) for name, function in functions.items()}

    def _or_on_host(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return function(self, *arguments, **options)
            except NotImplementedError:  # Torch raises it too, for a dtype that a kernel lacks.
                pass
            except RuntimeError as error:
                raise typed(error, self.device) from None
            return self._on_host(name, *arguments, **options)

        return call

    def _on_host(self, name: str, /, *arguments: Any, out: TorchArray | None = None, **options: Any) -> Any:
        self.host_use.used_host = True
        given = list(_mapped(to_host, arguments))
        if name.endswith("_into"):
            out, given[0] = arguments[0], given[0].copy()
        result = operator.attrgetter(name)(NUMPY)(*given, **{key: to_host(it) for key, it in options.items()})
        if out is None:
            return _mapped(self.asarray, result)
        out[...] = given[0] if result is None else result
        return out


def _exports(module: ModuleType) -> dict[str, Callable[..., Any]]:
    """The public functions whose first parameter is the namespace, `xp`."""
    functions = inspect.getmembers(module, lambda member: isinstance(member, FunctionType | functools.partial))
    return {
        name: function
        for name, function in functions
        if not name.startswith("_") and next(iter(inspect.signature(function).parameters), None) == "xp"
    }


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_mapped(convert, item) for item in value)
    return convert(value) if isinstance(value, np.ndarray | np.generic | TorchArray) else value
