"""The protocols by which NumPy and other libraries hand their work to an operand."""

from types import ModuleType
from typing import Any

import numpy as np

from teletensor import array_api
from teletensor.client.arrays.conversion import DLPACK_CPU
from teletensor.client.arrays.info import API_VERSIONS
from teletensor.client.ndarray.methods import NumpyMethods
from teletensor.client.ndarray.numpy_dispatch import array_function, array_ufunc
from teletensor.common import dtypes
from teletensor.common.dlpack import export_bfloat16
from teletensor.common.errors import InvalidArgumentError


class NumpyProtocols(NumpyMethods):
    __slots__ = ()

    __array_function__ = array_function
    __array_ufunc__ = array_ufunc
    __array_priority__ = 1.0  # Above an array's. Dask picks by it whose function joins or multiplies two chunks.

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise InvalidArgumentError(f"{api_version!r} is not one of the versions {', '.join(API_VERSIONS)}.")
        return array_api

    def to_numpy(self, dtype: Any = None) -> Any:
        """`np.asarray(self)`. Matplotlib looks for this method, and without it would fetch row after row."""
        return np.asarray(self, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        """Where an export lies: no consumer could reach the worker's memory."""
        return DLPACK_CPU

    def __dlpack__(
        self: Any, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy is False:
            raise BufferError("A remote tensor is exported by downloading it, which is a copy.")
        if self.dtype == dtypes.BFLOAT16:
            return export_bfloat16(np.asarray(self))
        return np.asarray(self).__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)
