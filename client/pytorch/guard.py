"""Mends the two functions of the device guard that must not throw.

Torch's guard for a device in Python asks Python for the device's type at every call. That fails while a signal is
pending or an exception is on its way. So Ctrl-C, or an error in a backward hook, would abort the process.
"""

import ctypes
import itertools

import cffi
import torch

_KINDS = torch._C._autograd.DeviceType
_REGISTRY = "_ZN3c104impl26device_guard_impl_registryE"  # c10::impl::device_guard_impl_registry
_GET_STREAM, _EXCHANGE_STREAM = 5, 9  # Their places among the virtual functions of DeviceGuardImplInterface.
_HEADER_SLOTS, _TABLE_SLOTS = 2, 64  # Type information precedes the functions, and there are fewer than this.


def mend() -> None:
    """Gives the registered guard a copy of its virtual table, in which those two need no Python code."""
    ffi = cffi.FFI()
    ffi.cdef("typedef struct { int8_t device_type, device_index; int64_t id; } Stream;")
    registry = ctypes.c_void_p.in_dll(ctypes.CDLL(torch._C.__file__), _REGISTRY)
    guards = ffi.cast("void ****", ctypes.addressof(registry))
    ours, cpus = guards[int(_KINDS.PrivateUse1)], guards[int(_KINDS.CPU)]
    table = ffi.new("void *[]", list((ours[0] - _HEADER_SLOTS)[0:_TABLE_SLOTS]))
    functions = table + _HEADER_SLOTS
    only_stream = ffi.new("Stream *", [int(_KINDS.PrivateUse1), 0, 0])
    # Unlike ctypes, cffi can return a struct from a callback. A built-in as its body runs no signal handler.
    get_stream = ffi.callback("Stream (void)", itertools.repeat(only_stream[0]).__next__)
    functions[_GET_STREAM] = get_stream
    functions[_EXCHANGE_STREAM] = cpus[0][_EXCHANGE_STREAM]  # It does nothing, and its result is only given back to it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((table, only_stream, get_stream)))  # Torch outlives this module.
    ours[0] = functions
