"""Uploads that NumPy would not have copied, as by `asarray`. A write to one warns while the original is in use.

The other direction is not watched. NumPy does not report a write to an array, and a checksum would also blame programs
that refill a buffer after they are done with its tensor.
"""

import contextlib
import weakref
from typing import Any

import numpy as np

from teletensor.client.support import callsite
from teletensor.client.tensor.eager import Remote
from teletensor.common.dtypes import HostArray


def watch(tensor: object, array: HostArray, given: object) -> None:
    """`tensor` is the upload of `array`, which is NumPy's conversion of `given` and may share its memory."""
    owner = array  # A view such as `data[:10]` is usually gone after the call.
    while isinstance(base := _exporter(owner.base), np.ndarray):
        owner = base
    if not (isinstance(tensor, Remote) and owner.flags.writeable and array.size):
        return
    holders: list[weakref.ref[Any]] = [weakref.ref(owner)]
    is_borrowed, lender = owner.base is not None, _exporter(given)
    if is_borrowed:
        with contextlib.suppress(TypeError):
            holders.append(weakref.ref(lender))
    # A `bytearray` has no weak references, and a write to a memory map outlives the map.
    lasts, source = is_borrowed and isinstance(lender, bytearray | np.memmap), callsite.caller()

    def warn_if_held() -> None:
        if lasts or any(holder() is not None for holder in holders):
            message = (
                f"This line writes to a tensor that {callsite.describe(source)} made from an array on the client. "
                "NumPy would change that array too, but the tensor is a copy. Assign the result to the array, or make "
                "the array with teletensor.numpy. Use np.array() if a copy is meant."
            )
            callsite.warn(RuntimeWarning(message))

    tensor.root.before_first_write(warn_if_held)


def _exporter(value: object) -> object:
    return value.obj if isinstance(value, memoryview) else value
