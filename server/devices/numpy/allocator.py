"""Lets a function approve each array that NumPy is about to allocate, temporaries included.

This is NumPy's configurable allocator (NEP 49), which has a C interface only. It is set per `contextvars.Context`, so
code that runs outside such a context pays nothing. `free` stays NumPy's own: arrays also die while an exception is
being raised, and Python cannot be called then.
"""

import contextvars
import ctypes
from collections.abc import Callable
from ctypes import PYFUNCTYPE, c_size_t, c_void_p, py_object
from typing import Any

import numpy as np
from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

_Malloc = PYFUNCTYPE(c_void_p, c_void_p, c_size_t)
_Calloc = PYFUNCTYPE(c_void_p, c_void_p, c_size_t, c_size_t)
_SET_HANDLER, _DEFAULT_HANDLER = 304, 306  # Indices into NumPy's C API table, which are part of its ABI.

_approve: contextvars.ContextVar[Callable[[int], bool]] = contextvars.ContextVar("approve")


class _Handler(ctypes.Structure):
    """`PyDataMem_Handler`, version 1."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("state", c_void_p),
        ("malloc", _Malloc),
        ("calloc", _Calloc),
        ("realloc", c_void_p),
        ("free", c_void_p),
    )


def approving_context(approve: Callable[[int], bool]) -> contextvars.Context:
    """Returns a context in which NumPy raises MemoryError for any size that `approve` declines. It must not raise."""
    context = contextvars.Context()
    context.run(np.seterr, all="ignore")  # Infinities and NaNs are results, as in TensorFlow.
    context.run(_approve.set, approve)
    context.run(_set_handler, _capsule)
    return context


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    return PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_capsule_name = _python_function("PyCapsule_GetName", c_void_p, py_object)
_capsule_content = _python_function("PyCapsule_GetPointer", c_void_p, py_object, c_void_p)
_new_capsule = _python_function("PyCapsule_New", py_object, c_void_p, c_void_p, c_void_p)


def _wrap(default_capsule: object) -> object:
    name = _capsule_name(default_capsule)
    default = _Handler.from_address(_capsule_content(default_capsule, name))
    malloc, calloc = default.malloc, default.calloc
    handler = _Handler.from_buffer_copy(default)
    handler.name = b"teletensor"
    handler.malloc = _Malloc(lambda state, size: malloc(state, size) if _approve.get()(size) else None)
    handler.calloc = _Calloc(lambda state, n, size: calloc(state, n, size) if _approve.get()(n * size) else None)
    ctypes.pythonapi.Py_IncRef(py_object(handler))  # Arrays that outlive this module still look `free` up in it.
    return _new_capsule(ctypes.addressof(handler), name, None)


_table = ctypes.cast(_capsule_content(_ARRAY_API, None), ctypes.POINTER(c_void_p))
_set_handler = PYFUNCTYPE(py_object, py_object)(_table[_SET_HANDLER])
_capsule = _wrap(py_object.from_address(_table[_DEFAULT_HANDLER]).value)
