"""Where each tensor lies in a safetensors or .npy file. Content decides the format: cached blobs have no suffix."""

import io
import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import DataLossError, InvalidArgumentError
from teletensor.common.specs import Shape, TensorSpec

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_LENGTH_BYTES = 8
_PEEK_BYTES = 16384  # NumPy refuses a header that is longer than 10,000 bytes.

_DTYPES = {
    "BOOL": dtypes.BOOL,
    "BF16": dtypes.BFLOAT16,
    **{f"{dtype.kind.upper()}{8 * dtype.itemsize}": dtype for dtype in dtypes.REALS if dtype != dtypes.BFLOAT16},
    "C64": dtypes.COMPLEX64,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

_PICKLE = "a pickle, which could run any code. Convert it to safetensors"
_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the file itself with `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint or an .npz. Convert it to safetensors",
    **{bytes([0x80, protocol]): _PICKLE for protocol in range(2, 6)},
    b"\x89HDF": "an HDF5 file. Convert it to safetensors",
    b"GGUF": "a GGUF file. Convert it to safetensors",
    b"\x1f\x8b": "compressed with gzip. Unpack it",
    b"<": "HTML or XML, as a failed download leaves it",
}


class Stored(NamedTuple):
    """One tensor in a file. `dtype` is the file's name for it if we have no such dtype."""

    dtype: DType | str
    shape: Shape
    start: int
    end: int
    is_swapped: bool = False
    is_column_major: bool = False


def read_header(file: int) -> tuple[str, dict[str, Stored]]:
    """The format and the tensors, all of which lie within the file. An .npy file's one tensor has the empty name."""
    head, size = os.pread(file, _PEEK_BYTES, 0), os.fstat(file).st_size
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return "npy", {"": _npy_header(head, size)}
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    if length <= MAX_HEADER_BYTES and head[_LENGTH_BYTES:].lstrip()[:1] in (b"{", b""):
        return "safetensors", _safetensors_header(file, length, size)
    known = (what for magic, what in _FOREIGN.items() if head.startswith(magic))
    raise InvalidArgumentError(f"it is {next(known, 'neither a safetensors nor an .npy file')}")


def lay_out(specs: Mapping[str, TensorSpec]) -> tuple[bytes, dict[str, int]]:
    """A safetensors header, and where each tensor starts.

    The safetensors library can write only contiguous tensors that are all in memory, which can double memory use.
    """
    spans, end = {}, 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):  # So that each is aligned.
        spans[name] = end, end + specs[name].nbytes
        end += specs[name].nbytes
    entries = {
        name: {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": spans[name]}
        for name, spec in specs.items()
    }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidArgumentError("the names and shapes take more than the format's 100 MB. Save several files")
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {name: len(header) + start for name, (start, _) in spans.items()}


def _safetensors_header(file: int, length: int, size: int) -> dict[str, Stored]:
    """The safetensors library validates the header, but does not expose the offsets."""
    import safetensors

    base = _LENGTH_BYTES + length
    _require_size(size, base)
    try:
        with safetensors.safe_open(f"/dev/fd/{file}", "numpy", backend="pread"):
            entries = json.loads(os.pread(file, length, _LENGTH_BYTES))
        return {name: _stored(entry, base) for name, entry in entries.items() if name != "__metadata__"}
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        if "not fully covered" in str(error):
            raise DataLossError(f"it is truncated or overlong: its {size:,} bytes do not match its header") from None
        raise InvalidArgumentError(f"its safetensors header is damaged ({error!s:.300})") from None


def _stored(entry: Mapping[str, Any], base: int) -> Stored:
    start, end = entry["data_offsets"]
    return Stored(_DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"]), base + start, base + end)


def _npy_header(head: bytes, size: int) -> Stored:
    stream = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_column_major, dtype = read(stream)
    except Exception as error:  # NumPy lets through whatever Python's parser raises.
        if stream.tell() == size:
            raise DataLossError("it is truncated within its .npy header") from None
        raise InvalidArgumentError(f"its .npy header is damaged ({error!s:.300})") from None
    if dtype.hasobject:
        raise InvalidArgumentError("it holds pickled objects, which could run any code. Save numbers instead")
    native = dtype.newbyteorder("=")
    if native not in dtypes.ALL:
        raise InvalidArgumentError(f"it holds {dtype!s:.200}, which is not a dtype that tensors have")
    if any(isinstance(length, bool) or length < 0 for length in shape):
        raise InvalidArgumentError(f"its .npy header is damaged (the shape is {shape})")
    start = stream.tell()
    end = start + math.prod(shape) * dtype.itemsize
    _require_size(size, end)
    return Stored(dtypes.as_dtype(native), shape, start, end, not dtype.isnative, is_column_major)


def _require_size(size: int, needed: int) -> None:
    if size < needed:
        raise DataLossError(f"it is truncated: it has {size:,} bytes, and needs at least {needed:,}")
