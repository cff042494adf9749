"""The user's line that issued an op, as one integer that travels with the op and comes back with its failure."""

import functools
import os
import site
import sys
import sysconfig
import threading
import traceback
import warnings
from types import FrameType

_LINE_BITS = 24
# These call our functions on the user's behalf. Dask composes its tasks with toolz.
_LIBRARIES = ("teletensor", "numpy", "torch", "dask", "toolz", "xarray")
_ARRAY_LIBRARIES = ("teletensor", "numpy", "scipy", "sklearn", "joblib")

_lock = threading.RLock()
_files = ["<unknown>"]
_file_codes: dict[str, int] = {}  # A file's number, shifted; 0 for the libraries' own files.


def caller(depth: int = 1) -> int:
    """`depth` says how many frames, from the calling one outwards, are known to be ours."""
    frame: FrameType | None = sys._getframe(depth)
    while frame is not None:
        code = _file_codes.get(frame.f_code.co_filename)
        if code is None:
            code = _learn(frame)
        if code:
            return code | (frame.f_lineno or 0)
        frame = frame.f_back
    return 0


def describe(source: int) -> str:
    number, line = divmod(source, 1 << _LINE_BITS)
    return f"{_files[number]}:{line}" if 0 < number < len(_files) else _files[0]


def warn(warning: Warning) -> None:
    """Warns at the user's line."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and _is_library(frame):
        level, frame = level + 1, frame.f_back
    warnings.warn(warning, stacklevel=level)


def user_frame() -> tuple[FrameType, int]:
    """The innermost frame that is not installed code, or in an installed program, not an array library's.

    It comes with its `stacklevel`, for a warning by the calling function.
    """
    frames = [(frame, level) for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), start=1)]
    outside = [it for it in frames if not _is_library(it[0], _ARRAY_LIBRARIES)]
    own = [it for it in outside if not it[0].f_code.co_filename.startswith(_installed_prefixes())]
    return (own or outside or frames)[0]


def is_library_code(frame: FrameType) -> bool:
    return _is_library(frame) or frame.f_code.co_filename.startswith(_installed_prefixes())


@functools.cache
def _installed_prefixes() -> tuple[str, ...]:
    folders = (*site.getsitepackages(), site.getusersitepackages(), *map(sysconfig.get_path, ("stdlib", "scripts")))
    return ("<frozen", *(folder + os.sep for folder in folders))


def _is_library(frame: FrameType, libraries: tuple[str, ...] = _LIBRARIES) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in libraries


def _learn(frame: FrameType) -> int:
    with _lock:
        code = 0
        if not _is_library(frame):
            code = len(_files) << _LINE_BITS
            _files.append(frame.f_code.co_filename)
        _file_codes[frame.f_code.co_filename] = code
        return code
