"""Where each tensor lies in a safetensors or .npy file. Content decides the format: cached blobs have no suffix."""

import functools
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
from teletensor.common.ops.families.files import FLOAT8_DTYPES, PICKLED
from teletensor.common.specs import Shape, TensorSpec

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
PEEK_BYTES = 16384  # NumPy refuses a header that is longer than 10,000 bytes.
NPY_MAGIC = np.lib.format.MAGIC_PREFIX
NPY_PREFIX_BYTES = 12  # The magic, a version, and the header's length in two or four bytes.
EMPTY_ZIP = b"PK\x05\x06"
_LENGTH_BYTES = 8
_METADATA = "__metadata__"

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

    @property
    def is_readable(self) -> bool:
        return not isinstance(self.dtype, str) or self.dtype in FLOAT8_DTYPES

    @property
    def element(self) -> DType:
        """The dtype in which a readable tensor is read, before any conversion."""
        return FLOAT8_DTYPES[self.dtype] if isinstance(self.dtype, str) else self.dtype


def format_of(head: bytes, path: str) -> str:
    if head.startswith(NPY_MAGIC):
        return "npy"
    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    is_safetensors = length <= MAX_HEADER_BYTES and head[_LENGTH_BYTES:].lstrip()[:1] in (b"{", b"")
    if is_safetensors and len(head) > _LENGTH_BYTES:
        return "safetensors"
    if head.startswith((b"PK\x03\x04", EMPTY_ZIP)):
        return "npz"
    known = next((what for magic, what in _FOREIGN.items() if head.startswith(magic)), None)
    if not known and (path.lower().endswith(".json") or head.lstrip().startswith(b"{")):
        return "index"
    if is_safetensors:
        raise DataLossError(f"it is truncated: it has only {len(head)} bytes")
    raise InvalidArgumentError(f"it is {known or 'neither a safetensors, .npy or .npz file nor an index of shards'}")


def read_into(file: int, buffer: memoryview, position: int) -> None:
    while buffer:
        if not (count := os.preadv(file, [buffer], position)):
            raise DataLossError("it is truncated")
        buffer, position = buffer[count:], position + count


def lay_out(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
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
    text = json.dumps({_METADATA: metadata, **entries} if metadata else entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise InvalidArgumentError("the names and shapes take more than the format's 100 MB. Save several files")
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {name: len(header) + start for name, (start, _) in spans.items()}


def read_safetensors(file: int, head: bytes, size: int) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors and the metadata. The safetensors library validates the header, but does not expose the offsets."""
    import safetensors

    length = int.from_bytes(head[:_LENGTH_BYTES], "little")
    base = _LENGTH_BYTES + length
    _require_size(size, base)
    try:
        with safetensors.safe_open(f"/dev/fd/{file}", "numpy", backend="pread"):
            entries = json.loads(os.pread(file, length, _LENGTH_BYTES))
        metadata = entries.pop(_METADATA, None) or {}
        return {name: _stored(entry, base) for name, entry in entries.items()}, metadata
    except (safetensors.SafetensorError, ValueError, TypeError) as error:
        if "not fully covered" in str(error):
            raise DataLossError(f"it is truncated or overlong: its {size:,} bytes do not match its header") from None
        raise InvalidArgumentError(f"its safetensors header is damaged ({error!s:.300})") from None


def _stored(entry: Mapping[str, Any], base: int) -> Stored:
    start, end = entry["data_offsets"]
    return Stored(_DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"]), base + start, base + end)


def npy_header(spec: TensorSpec) -> bytes:
    fields = {"descr": spec.dtype.str, "fortran_order": False, "shape": spec.shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()


def rest_of_npy_header(prefix: bytes) -> int:
    """How many more bytes `read_npy` needs after the first `NPY_PREFIX_BYTES`."""
    end = 10 if prefix[6:7] == b"\1" else 12
    return min(max(end + int.from_bytes(prefix[8:end], "little") - len(prefix), 0), PEEK_BYTES)


def read_lone_npy(head: bytes, size: int) -> Stored:
    """Unlike an archive, a file of one array has nothing else to offer if its dtype is not supported."""
    stored = read_npy(head[: NPY_PREFIX_BYTES + rest_of_npy_header(head[:NPY_PREFIX_BYTES])], size)
    if not stored.is_readable:
        cause = "which could run any code" if stored.dtype == PICKLED else "which is not a dtype that tensors have"
        raise InvalidArgumentError(f"it holds {stored.dtype}, {cause}. Save numbers instead")
    return stored


def read_npy(header: bytes, size: int) -> Stored:
    """`size` is that of the whole file, within which the array must lie."""
    try:
        shape, is_column_major, dtype = _parse_npy(header)
    except Exception as error:  # NumPy lets through whatever Python's parser raises.
        if len(header) == size < NPY_PREFIX_BYTES + rest_of_npy_header(header[:NPY_PREFIX_BYTES]):
            raise DataLossError("it is truncated within its .npy header") from None
        raise InvalidArgumentError(f"its .npy header is damaged ({error!s:.300})") from None
    if any(isinstance(length, bool) or length < 0 for length in shape):
        raise InvalidArgumentError(f"its .npy header is damaged (the shape is {shape})")
    start, native = len(header), dtype.newbyteorder("=")
    if native not in dtypes.ALL:
        return Stored(PICKLED if dtype.hasobject else f"{dtype!s:.200}", shape, start, size)
    end = start + math.prod(shape) * dtype.itemsize
    _require_size(size, end)
    return Stored(dtypes.as_dtype(native), shape, start, end, not dtype.isnative, is_column_major)


@functools.lru_cache(maxsize=64)  # NumPy's parser is slow, and the many members of an archive tend to be alike.
def _parse_npy(header: bytes) -> tuple[Shape, bool, DType]:
    stream = io.BytesIO(header)
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    return (np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0)(stream)


def _require_size(size: int, needed: int) -> None:
    if size < needed:
        raise DataLossError(f"it is truncated: it has {size:,} bytes, and needs at least {min(needed, 2**64):,}")
