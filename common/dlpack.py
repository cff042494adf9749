"""DLPack's description of a tensor, for what NumPy and torch cannot export by themselves."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray

CPU_DEVICE, EXTENSION_DEVICE = 1, 12
_UNSIGNED_CODE, _BFLOAT_CODE = 1, 4


class ManagedTensor(ctypes.Structure):
    """`DLManagedTensor` of dlpack.h."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


# Prototypes of our own, since other libraries set the argument types of `ctypes.pythonapi`'s shared functions.
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def managed_tensor_in(capsule: Any) -> ManagedTensor:
    """That of an unversioned capsule that nobody has consumed. It is valid while the capsule lives."""
    return ManagedTensor.from_address(_pointer_in(capsule, b"dltensor"))


def export_bfloat16(array: HostArray) -> Any:
    """NumPy knows no bfloat16, so it exports the bits as integers, and only the type's code is changed."""
    capsule = array.view(np.uint16).__dlpack__()
    managed_tensor_in(capsule).code = _BFLOAT_CODE
    return capsule


def import_bfloat16(exporter: Any) -> HostArray | None:
    """None unless it is a bfloat16 tensor in this machine's memory."""
    if "bfloat16" not in str(getattr(exporter, "dtype", "")) or not hasattr(exporter, "__dlpack__"):
        return None
    if exporter.__dlpack_device__()[0] != CPU_DEVICE:
        return None
    managed_tensor_in(capsule := exporter.__dlpack__()).code = _UNSIGNED_CODE
    as_integers: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
    return np.from_dlpack(as_integers).view(dtypes.BFLOAT16)
