"""Downloads that NumPy makes although the user did not ask for one."""

import warnings
import weakref
from collections.abc import Callable

from teletensor.client.support import callsite
from teletensor.client.tensor import tape
from teletensor.client.tensor.interpreter import RECORDERS, adopted
from teletensor.client.tensor.storage import Storage
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidTypeError

LARGE_BYTES = 8 << 20

_warned: weakref.WeakSet[object] = weakref.WeakSet()


class DownloadWarning(UserWarning):
    """A large tensor was turned into a NumPy array, so the work on it goes on in this process."""


def download_implicitly(storage: Storage, download: Callable[[], HostArray]) -> HostArray:
    """Refuses to lose a gradient, and warns of the session's first large download."""
    if RECORDERS and tape.is_marked(current := adopted(storage).storage):
        if tape.is_tracked(current):
            raise InvalidTypeError(
                "NumPy is about to download a tensor that is being differentiated, which would lose its gradient. "
                "Use a function of teletensor.array_api, or tt.stop_gradient() if the value is meant as a constant."
            )
        message = "Another thread is differentiating by a variable behind this download, which counts as a constant."
        warnings.warn(DownloadWarning(f"{message} Call numpy() if that is meant."), stacklevel=callsite.user_frame()[1])
    array, session = download(), storage.device.session
    if array.nbytes >= LARGE_BYTES and session not in _warned:
        message = (
            f"This line downloaded a tensor of shape {array.shape} ({array.nbytes / 2**20:,.0f} MiB), because it was "
            "converted to a NumPy array. Use teletensor.array_api to keep the work on the worker, or .numpy() if "
            "you mean to download. This session will not warn again."
        )
        warnings.warn(DownloadWarning(message), stacklevel=callsite.user_frame()[1])
        _warned.add(session)  # Set after the warning, so that a filter which makes it an error refuses every download.
    return array
