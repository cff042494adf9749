"""Files of tensors in the worker's data folder. Each op moves a few, so a client can show progress and cancel."""

from collections.abc import Sequence

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidTypeError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attr
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.ops.state import FileReader, FileWriter, KernelState
from teletensor.common.specs import PartialShape, Shape, spec_of

FAMILY = Family("Files", origin=Origin.TELETENSOR)

SAVED_DTYPES = tuple(dtype for dtype in dtypes.ALL if dtype != dtypes.COMPLEX128)

_PATH = {"path": attrs.string()}
_NAMES = {"names": Attr("string", is_list=True)}
_SHAPES = {"shapes": Attr("shape", is_list=True)}
_SAVED = {"dtypes": Attr("type", allowed=SAVED_DTYPES, is_list=True)}


def _declared_shapes(
    *_: Operand, names: Sequence[str], dtypes: Sequence[DType], shapes: Sequence[PartialShape]
) -> Sequence[PartialShape]:
    rules.require(len(names) == len(dtypes) == len(shapes), "names, dtypes and shapes must be equally long")
    rules.require(all(shape is not None and None not in shape for shape in shapes), "all shapes must be fully known")
    return shapes


def _create_shape(*, names: Sequence[str], dtypes: Sequence[DType], shapes: Sequence[PartialShape]) -> Shape:
    _declared_shapes(names=names, dtypes=dtypes, shapes=shapes)
    rules.require(len(set(names)) == len(names), "two tensors have the same name")
    rules.require("__metadata__" not in names, "safetensors reserves the name '__metadata__'")
    rules.require(all(name.encode(errors="replace").decode() == name for name in names), "names must be valid UTF-8")
    return ()


def _write_shape(writer: Operand, values: list[Operand], *, names: Sequence[str]) -> Shape:
    rules.require(len(names) == len(values), f"there are {len(values)} values, but {len(names)} names")
    return ()


def _require_kind(resource: object, kind: type) -> None:
    if not isinstance(resource, kind):
        raise InvalidTypeError(f"its resource is not a {kind.__name__}")


@FAMILY.op("ArrayFileOpen", "-> reader: resource, index: uint8", attrs=_PATH, shape=lambda: [(), None], stateful=True)
def open_file(xp: Namespace, *, state: KernelState, path: str) -> tuple[FileReader, Array]:
    """Opens a safetensors or .npy file. `index` is JSON with its `format`, the dtype and shape of its `tensors` by
    name, and the digest of a `sample` of their content."""
    reader = state.open_file(path)
    return reader, xp.asarray(np.frombuffer(reader.index(), np.uint8))


@FAMILY.op(
    "ArrayFileRead",
    "reader: resource -> values: dtypes",
    attrs={**_NAMES, "dtypes": attrs.dtype_list(1), **_SHAPES},
    shape=_declared_shapes,
    stateful=True,
)
def read(
    xp: Namespace, reader: FileReader, *, names: Sequence[str], dtypes: Sequence[DType], shapes: Sequence[Shape]
) -> list[Array]:
    """The tensors of these names, which must have these dtypes and shapes."""
    _require_kind(reader, FileReader)
    return list(map(xp.asarray, map(reader.read, names, dtypes, shapes)))


@FAMILY.op(
    "ArrayFileCreate",
    "-> writer: resource",
    attrs={**_PATH, **_NAMES, **_SAVED, **_SHAPES},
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
) -> FileWriter:
    """Begins a safetensors file of such tensors. If `writer` is released before its commit, `path` stays as it was."""
    return state.create_file(
        path, {name: spec_of(*rest, "") for name, *rest in zip(names, dtypes, shapes, strict=True)}
    )


@FAMILY.op(
    "ArrayFileWrite",
    "writer: resource, values: dtypes -> next_writer: resource",
    attrs=_NAMES | _SAVED,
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
