"""Files of tensors in the worker's data folder. Each op moves a few, so a client can show progress and cancel.

Workers of the first release refuse every attr here that has a default, so a client sets those only where it must.
"""

import json
from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import MAX_STRING_BYTES, Attr
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.ops.state import FileReader, FileWriter, KernelState, Part
from teletensor.common.specs import PartialShape, Shape, spec_of

FAMILY = Family("Files", origin=Origin.TELETENSOR)

SAVED_DTYPES = tuple(dtype for dtype in dtypes.ALL if dtype != dtypes.COMPLEX128)
_NUMPY_DTYPES = tuple(dtype for dtype in dtypes.ALL if dtype != dtypes.BFLOAT16)
DTYPES_BY_FORMAT = {"safetensors": SAVED_DTYPES, "npy": _NUMPY_DTYPES, "npz": _NUMPY_DTYPES}
# Tensors cannot have these dtypes of safetensors, but a read can convert them.
FLOAT8_DTYPES: dict[str, DType] = {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
PICKLED = "pickled objects"  # What a file's index has in place of such an array's dtype.

_PATH = {"path": attrs.string()}
_NAMES = {"names": Attr("string", is_list=True)}
_SHAPES = {"shapes": Attr("shape", is_list=True)}
_DTYPES = {"dtypes": attrs.dtype_list()}
_OPTIONAL_STRINGS = Attr("string", (), is_list=True)


def encode_part(part: Part) -> str:
    return ",".join(f"{taken.start}:{taken.stop}:{taken.step}" for taken in part)


def encode_metadata(metadata: Mapping[str, str]) -> list[str]:
    text = json.dumps(dict(metadata))
    return [text[start : start + MAX_STRING_BYTES] for start in range(0, len(text), MAX_STRING_BYTES)]


def is_text(value: object) -> bool:
    """Whether it is a string that UTF-8 can encode."""
    return isinstance(value, str) and value.encode(errors="replace").decode() == value


def _decode_part(text: str) -> Part | None:
    try:
        axes = [map(int, axis.split(":")) for axis in text.split(",")] if text else []
        return tuple(range(start, stop, step) for start, stop, step in axes) or None
    except ValueError:
        raise InvalidArgumentError(f"a part is start:stop:step for each axis, not {text!r:.80}") from None


def _decode_metadata(pieces: Sequence[str]) -> dict[str, str]:
    try:
        metadata = json.loads("".join(pieces) or "{}")
    except (ValueError, RecursionError):
        metadata = None
    if not (isinstance(metadata, dict) and all(map(is_text, (*metadata, *metadata.values())))):
        raise InvalidArgumentError("metadata must be a JSON object of strings")
    return metadata


def _declared_shapes(
    *_: Operand, names: Sequence[str], dtypes: Sequence[DType], shapes: Sequence[PartialShape]
) -> Sequence[PartialShape]:
    rules.require(len(names) == len(dtypes) == len(shapes), "names, dtypes and shapes must be equally long")
    rules.require(all(shape is not None and None not in shape for shape in shapes), "all shapes must be fully known")
    return shapes


def _read_shapes(
    _: Operand, *, names: Sequence[str], dtypes: Sequence[DType], shapes: Sequence[PartialShape], parts: Sequence[str]
) -> Sequence[PartialShape]:
    rules.require(len(list(map(_decode_part, parts))) in (0, len(names)), "parts must be empty or as long as names")
    return _declared_shapes(names=names, dtypes=dtypes, shapes=shapes)


def _create_shape(
    *,
    names: Sequence[str],
    dtypes: Sequence[DType],
    shapes: Sequence[PartialShape],
    format: str,
    metadata: Sequence[str],
) -> Shape:
    _declared_shapes(names=names, dtypes=dtypes, shapes=shapes)
    rules.require(len(set(names)) == len(names), "two tensors have the same name")
    rules.require(all(map(is_text, names)), "names must be valid UTF-8")
    rules.require(set(dtypes) <= set(DTYPES_BY_FORMAT[format]), f"the format {format} lacks one of the dtypes")
    rules.require(format != "npy" or len(names) == 1, "an .npy file holds one tensor")
    rules.require(not _decode_metadata(metadata) or format == "safetensors", "only safetensors has metadata")
    rules.require(format != "safetensors" or "__metadata__" not in names, "safetensors reserves '__metadata__'")
    return ()


def _write_shape(writer: Operand, values: list[Operand], *, names: Sequence[str]) -> Shape:
    rules.require(len(names) == len(values), f"there are {len(values)} values, but {len(names)} names")
    return ()


def _require_kind(resource: object, kind: type) -> None:
    if not isinstance(resource, kind):
        raise InvalidTypeError(f"its resource is not a {kind.__name__}")


@FAMILY.op(
    "ArrayFileOpen",
    "-> reader: resource, index: uint8",
    attrs={**_PATH, "version": Attr("int", 1, allowed=(1, 2))},
    shape=lambda: [(), None],
    stateful=True,
)
def open_file(xp: Namespace, *, state: KernelState, path: str, version: int) -> tuple[FileReader, Array]:
    """Opens a safetensors, .npy or .npz file. `index` is JSON with its `format`, the dtype and shape of its `tensors`
    by name, and the digest of a `sample` of their content.

    With `version` 2, `path` may be a model's folder or an index of shards. The JSON then also has the `path` of the
    file that was opened, its `metadata`, an index's `shards` by tensor, and the device's `capacity` in bytes."""
    reader = state.open_file(path, finds_model=version > 1)
    index = reader.contents()
    if version > 1:
        index |= reader.details() | {"capacity": state.capacity}
    return reader, xp.asarray(np.frombuffer(json.dumps(index).encode(), np.uint8))


@FAMILY.op(
    "ArrayFileRead",
    "reader: resource -> values: dtypes",
    attrs={**_NAMES, "dtypes": attrs.dtype_list(1), **_SHAPES, "parts": _OPTIONAL_STRINGS},
    shape=_read_shapes,
    stateful=True,
)
def read(
    xp: Namespace,
    reader: FileReader,
    *,
    names: Sequence[str],
    dtypes: Sequence[DType],
    shapes: Sequence[Shape],
    parts: Sequence[str],
) -> list[Array]:
    """The tensors of these names, converted to these dtypes.

    A tensor's entry in `parts` is empty for all of it, or has the arguments of Python's `range` for each axis, as in
    "0:4:2,7:-1:-1". Its entry in `shapes` is that of the part, give or take axes of size 1."""
    _require_kind(reader, FileReader)
    wanted = zip(names, dtypes, shapes, map(_decode_part, parts or [""] * len(names)), strict=True)
    return [reader.read(*tensor, xp) for tensor in wanted]


@FAMILY.op(
    "ArrayFileCreate",
    "-> writer: resource",
    attrs={
        **_PATH,
        **_NAMES,
        **_DTYPES,
        **_SHAPES,
        "format": attrs.string("safetensors", allowed=tuple(DTYPES_BY_FORMAT)),
        "metadata": _OPTIONAL_STRINGS,
    },
    shape=_create_shape,
    stateful=True,
)
def create(
    xp: Namespace,
    *,
    state: KernelState,
    path: str,
    names: Sequence[str],
    dtypes: Sequence[DType],
    shapes: Sequence[Shape],
    format: str,
    metadata: Sequence[str],
) -> FileWriter:
    """Begins a file of such tensors. If `writer` is released before its commit, `path` stays as it was.

    `metadata` is a JSON object of strings, cut into pieces that each fit an attr."""
    specs = {name: spec_of(*rest, "") for name, *rest in zip(names, dtypes, shapes, strict=True)}
    return state.create_file(path, specs, format, _decode_metadata(metadata))


@FAMILY.op(
    "ArrayFileWrite",
    "writer: resource, values: dtypes -> next_writer: resource",
    attrs=_NAMES | _DTYPES,
    shape=_write_shape,
    stateful=True,
)
def write(xp: Namespace, writer: FileWriter, values: list[Array], *, names: Sequence[str]) -> FileWriter:
    """Writes some of the tensors, in any order. The output is the writer again, so that a failure reaches the later
    writes and the commit."""
    _require_kind(writer, FileWriter)
    for name, value in zip(names, values, strict=True):
        writer.write(name, value)
    return writer


@FAMILY.op("ArrayFileCommit", "writer: resource -> done: bool", attrs={}, shape=rules.scalar, stateful=True)
def commit(xp: Namespace, writer: FileWriter) -> Array:
    """Flushes the whole file to disk, and puts it in place of the old one in one step."""
    _require_kind(writer, FileWriter)
    writer.commit()
    return xp.asarray(True)
