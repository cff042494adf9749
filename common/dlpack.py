"""DLPack's description of a tensor, for what NumPy and torch cannot export by themselves."""

import ctypes
from typing import Any

EXTENSION_DEVICE = 12
BFLOAT_CODE = 4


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
