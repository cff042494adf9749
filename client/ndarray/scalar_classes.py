"""Lets a scalar pass `isinstance(x, float)`, and the like for `np.floating` and `numbers.Real`, as NumPy's does.

`isinstance` asks for `__class__` when the type does not match. Only modules that import `teletensor.numpy` get NumPy's
answer. Libraries would go on to read a C double that is not there, and other programs may tell tensors from numbers so.
"""

import dis
import sys
from types import FrameType, FunctionType, ModuleType
from typing import Any, cast

from teletensor.client.tensor.interpreter import is_tracing
from teletensor.client.tensor.scalars import is_scalar

_MODULE = "teletensor.numpy"
_MATCH_CLASS = dis.opmap["MATCH_CLASS"]


def apparent_class(x: Any) -> type:
    if not x.region.shape and _asks_as_numpy_program(sys._getframe().f_back):
        acts_as_scalar = is_scalar(x.resolved()) if is_tracing() else x.settled_as_scalar()  # A trace cannot wait.
        return cast(type, x.dtype.type) if acts_as_scalar else type(x)
    return type(x)


def _asks_as_numpy_program(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name == "__instancecheck__":  # That of an abstract class.
        frame = frame.f_back
    if frame is None or str(frame.f_globals.get("__name__")).startswith("teletensor."):
        return False
    if "isinstance" not in frame.f_code.co_names and _MATCH_CLASS not in frame.f_code.co_code[::2]:
        return False
    return any(map(_is_ours, [*frame.f_globals.values()]))


def _is_ours(value: Any) -> bool:
    name = value.__name__ if type(value) is ModuleType else value.__module__ if type(value) is FunctionType else ""
    return name == _MODULE
