"""Downloads that NumPy makes although the user did not ask for one."""

import os
import site
import sys
import sysconfig
import traceback
import warnings
import weakref
from collections.abc import Callable
from types import FrameType

from teletensor.client.tensor import tape
from teletensor.client.tensor.interpreter import RECORDERS, adopted
from teletensor.client.tensor.storage import Storage
from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidTypeError

LARGE_BYTES = 8 << 20

_ARRAY_LIBRARIES = {"teletensor", "numpy", "scipy", "sklearn", "joblib"}
_warned: weakref.WeakSet[object] = weakref.WeakSet()


class DownloadWarning(UserWarning):
    """A large tensor was turned into a NumPy array, so the work on it goes on in this process."""


def download_implicitly(storage: Storage, download: Callable[[], HostArray]) -> HostArray:
    """Refuses to lose a gradient, and warns of the session's first large download."""
    if RECORDERS and tape.is_marked(current := adopted(storage).storage):
        if tape.is_tracked(current):
            raise InvalidTypeError(
                "NumPy is about to download a tensor that is being differentiated, which would lose its gradient. "
                "Use a function of teletensor.array_api, or call numpy() if the value is meant as a constant."
            )
        message = "Another thread is differentiating by a variable behind this download, which counts as a constant."
        warnings.warn(DownloadWarning(f"{message} Call numpy() if that is meant."), stacklevel=_user_level())
    array, session = download(), storage.device.session
    if array.nbytes >= LARGE_BYTES and session not in _warned:
        message = (
            f"This line downloaded a tensor of shape {array.shape} ({array.nbytes / 2**20:,.0f} MiB), because it was "
            "converted to a NumPy array. Use teletensor.array_api to keep the work on the worker, or .numpy() if "
            "you mean to download. This session will not warn again."
        )
        warnings.warn(DownloadWarning(message), stacklevel=_user_level())
        _warned.add(session)  # Set after the warning, so that a filter which makes it an error refuses every download.
    return array


def _user_level() -> int:
    """The innermost frame that is not installed code, or in an installed program, not an array library's."""
    folders = (*site.getsitepackages(), site.getusersitepackages(), *map(sysconfig.get_path, ("stdlib", "scripts")))
    installed = ("<frozen", *(folder + os.sep for folder in folders))
    frames = enumerate((frame for frame, _ in traceback.walk_stack(sys._getframe(1))), start=1)
    outside = {level: frame.f_code.co_filename for level, frame in frames if not _is_array_library(frame)}
    own = [level for level, file in outside.items() if not file.startswith(installed)]
    return min(own or outside, default=1)


def _is_array_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _ARRAY_LIBRARIES
