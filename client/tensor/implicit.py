"""Downloads that NumPy makes although the user did not ask for one."""

import math
import warnings
import weakref
import zlib
from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import numpy as np

from teletensor.client.support import callsite
from teletensor.client.tensor import tape
from teletensor.client.tensor.interpreter import RECORDERS, adopted
from teletensor.client.tensor.storage import Region, Storage
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from teletensor.common.sizes import show_size
from teletensor.common.specs import Shape

DownloadPolicy: TypeAlias = Literal["warn", "error", "allow"]

_QUIET_BYTES = 8 << 20
_REMEDY = "Use teletensor.numpy to keep the work on the worker, or .numpy() if you mean to download."


class DownloadWarning(UserWarning):
    """Tensors were turned into NumPy arrays, so the work on them goes on in this process."""


class ImplicitDownloads:
    """One session's policy, and what it has let through."""

    def __init__(self, policy: DownloadPolicy) -> None:
        if not isinstance(policy, str) or policy not in get_args(DownloadPolicy):
            raise InvalidArgumentError(f'`implicit_downloads` is "warn", "error" or "allow", not {policy!r:.80}.')
        self._policy = policy
        self._count = self._bytes = 0

    def run(self, region: Region, learn_shape: Callable[[], Shape], download: Callable[[], HostArray]) -> HostArray:
        """A single number does not count, whatever the policy."""
        _protect_gradient(region)
        if self._policy == "error" and math.prod(shape := learn_shape()) > 1:
            raise FailedPreconditionError(
                f"This line would download a tensor of shape {shape}, to convert it to a NumPy array, and the session "
                f'has implicit_downloads="error". {_REMEDY}'
            )
        array = download()
        if self._policy == "warn" and array.size > 1:
            self._count += 1
            self._bytes += array.nbytes
            if self._bytes >= _QUIET_BYTES:
                self._warn(array)
        return array

    def _warn(self, array: HostArray) -> None:
        total = f" That makes {show_size(self._bytes)} in {self._count:,} such downloads." if self._count > 1 else ""
        message = (
            f"This line downloaded a tensor of shape {array.shape} ({show_size(array.nbytes)}), because it was "
            f"converted to a NumPy array.{total} {_REMEDY} This session will not warn again."
        )
        warnings.warn(DownloadWarning(message), stacklevel=callsite.user_frame()[1])
        self._policy = "allow"  # After the warning, so that a filter which makes it an error refuses every download.


def watched(download: HostArray, storage: Storage) -> HostArray:
    """The download, for a caller that takes it for a view of the storage. A write to it gives a warning.

    NumPy does not report writes, so one check looks for them: when the download or the storage is dropped, or at exit.
    """
    memory = _Memory(download)
    trigger = weakref.ref(storage, lambda _: check())
    check: Callable[[], None] = weakref.finalize(
        memory, _warn_if_written, download, _checksum(download), callsite.caller(), trigger
    )
    return np.asarray(memory).view(download.dtype)


class _Memory:
    """The base of an array and of all its views, which tells when the last of them has gone."""

    def __init__(self, array: HostArray) -> None:
        self._array = array  # The interface holds only an address.
        self.__array_interface__ = array.__array_interface__


def _checksum(array: HostArray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _warn_if_written(download: HostArray, checksum: int, source: int, _trigger: object) -> None:
    """The trigger is an argument because a weak reference has to be kept alive for its callback to run."""
    if _checksum(download) != checksum:
        message = (
            f"The array that {callsite.describe(source)} took from a tensor was written to. It was only a download, so "
            "the tensor has not changed. Work on x.numpy(), and assign the result to x[...]."
        )
        warnings.warn(DownloadWarning(message), stacklevel=callsite.user_frame()[1])


def _protect_gradient(region: Region) -> None:
    if RECORDERS and tape.is_marked(current := adopted(region).storage):
        if tape.is_tracked(current):
            raise InvalidTypeError(
                "NumPy is about to download a tensor that is being differentiated, which would lose its gradient. "
                "Use a function of teletensor.array_api, or tt.stop_gradient() if the value is meant as a constant."
            )
        message = "Another thread is differentiating by a variable behind this download, which counts as a constant."
        warnings.warn(DownloadWarning(f"{message} Call numpy() if that is meant."), stacklevel=callsite.user_frame()[1])
