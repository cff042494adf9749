"""`load` and `save`, in which each worker reads or writes its own chunks.

A saved array is a folder with a file for each chunk, and a manifest that is written last. Saves to one folder take
turns between two sets of files, so one that fails leaves the last one whole.
"""

import contextlib
import functools
import json
import posixpath
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import dask.array as da
from dask.array.core import slices_from_chunks
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from teletensor.client.arrays.calls import call, call_all
from teletensor.client.dask.graphs import has_tensors, optimize
from teletensor.client.dask.metas import TASK_DEVICE
from teletensor.client.dask.scheduler import get
from teletensor.client.dask.sources import chunks_for, from_array, indices_of, source_array, upload
from teletensor.client.dask.workers import chosen_devices, living
from teletensor.client.dispatch.handles import Device
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state import checkpoints
from teletensor.client.state.checkpoints.files import OUT_OF_REACH, Checkpoint, FilePath, as_text, require_current
from teletensor.common import dtypes, errors
from teletensor.common.dtypes import DType
from teletensor.common.ops.families.files import SAVED_DTYPES, encode_part
from teletensor.common.specs import Shape

_MANIFEST = "array.safetensors"
_MANIFEST_KEY = "teletensor.dask"


class Manifest(NamedTuple):
    """Its `token` names the tensor in each part, so a part of another save is never taken for one of this.

    Attributes:
        generation: Counts the saves to the folder.
        writers: For each chunk, a number for the worker that wrote it.
    """

    token: str
    generation: int
    dtype: str
    chunks: Sequence[Sequence[int]] = ()
    writers: Sequence[int] = ()

    @property
    def format(self) -> str:
        return "safetensors" if dtypes.as_dtype(self.dtype) in SAVED_DTYPES else "npz"

    def part(self, folder: str, index: Shape) -> str:
        return posixpath.join(folder, ".".join(["ab"[self.generation % 2], *map(str, index), self.format]))


def load(path: FilePath, chunks: Any = "auto", devices: Any = None, *, name: str | None = None) -> da.Array:
    """A Dask array of a file, of which each worker reads only its own chunks, when they are needed.

    Args:
        path: What `tt.load` takes, which must be the same in each worker's `--data-dir`, or a folder of `save`.
        chunks: As Dask takes them. With "auto" a saved array keeps its own.
        devices: By default, all of the current session's.
        name: The tensor to read, if the file has several.
    """
    path, targets = as_text(path), chosen_devices(devices)
    readers = living(targets) or targets
    for device in readers:
        require_current(device, "read part of a file")
    if manifest := _newest_manifest(path, readers):
        array = _load_parts(path, manifest, readers)
        return array if isinstance(chunks, str) and chunks == "auto" else array.rechunk(chunks)
    checkpoint = Checkpoint(path, readers)
    names = list(checkpoint.names)
    if name is None and len(names) == 1:
        (name,) = names
    if name is None or name not in names:
        kind = errors.InvalidArgumentError if name is None else errors.NotFoundError
        raise kind(f"`name` must be one of the {len(names)} tensors of {path!r}, such as {names[:3]}, not {name!r}.")
    # This gives the usual errors for dtypes that tensors lack, and for files that are missing or differ.
    file = checkpoint.file_of(name)
    *_, contents = (checkpoint.open(file, device).contents for device in readers)
    shape = tuple(contents["tensors"][name][1])
    nothing = tuple(slice(0) for _ in shape)
    sample = checkpoints.load(path, readers[0], names=[name], index=nothing)
    dtype = (sample if isinstance(sample, Tensor) else sample[name]).dtype
    sizes = chunks_for(chunks, shape, dtype, readers)
    parts = ([range(it.start, it.stop) for it in index] for index in slices_from_chunks(sizes))
    tasks = (
        (functools.partial(_read, file, name, dtype, tuple(map(len, it)), encode_part(tuple(it))),) for it in parts
    )
    return source_array("load", tasks, sizes, dtype, targets)


def save(x: da.Array, path: FilePath) -> None:
    """Computes `x`, and has each worker write its chunks to the folder `path` in its `--data-dir`.

    It waits until all are on disk. Until then, `load` gives what was saved there before.
    """
    if not isinstance(x, da.Array):
        raise errors.InvalidTypeError(f"save takes a Dask array and then a path, not {x!r:.80}. See also tt.save.")
    folder, dtype = as_text(path), dtypes.as_dtype(x.dtype)
    if folder.lower().endswith((".npy", ".npz", ".safetensors")):
        raise errors.InvalidArgumentError(
            f"save writes a folder of parts, not a file like {folder!r}. For one file, use tt.save(x.compute(), path)."
        )
    if not has_tensors(x.dask):
        x = from_array(x)
    devices = living(chosen_devices())
    previous = _newest_manifest(folder, devices)
    manifest = Manifest(uuid.uuid4().hex, previous.generation + 1 if previous else 0, dtype.name)
    name, indices = f"save-{manifest.token}", list(indices_of(x.chunks))
    write = functools.partial(_write, folder, manifest)
    layer = {(name, *index): Task((name, *index), write, index, TaskRef((x.name, *index))) for index in indices}
    graph = HighLevelGraph.from_collections(name, layer, dependencies=[x])
    written = dict(zip(indices, get(optimize(graph, list(layer)), list(layer)), strict=True))
    # A mask leaves sizes unknown until now.
    chunks = [
        [written[(0,) * axis + (at,) + (0,) * (x.ndim - axis - 1)][0][axis] for at in range(count)]
        for axis, count in enumerate(x.numblocks)
    ]
    writers = {done.device.link: done.device for _, done in written.values()}
    numbers = {link: number for number, link in enumerate(writers)}
    manifest = manifest._replace(chunks=chunks, writers=[numbers[done.device.link] for _, done in written.values()])
    metadata = {_MANIFEST_KEY: json.dumps(manifest._asdict())}
    for device in writers.values():
        checkpoints.save({}, posixpath.join(folder, _MANIFEST), device, metadata=metadata)


def _read(path: str, name: str, dtype: DType, shape: Shape, part: str = "") -> Tensor:
    """Unlike `tt.load` this does not wait, so all workers read at once."""
    reader, _ = call_all("ArrayFileOpen", device=TASK_DEVICE.get(), path=path)
    tensor: Tensor = call("ArrayFileRead", reader, names=[name], dtypes=[dtype], shapes=[shape], parts=[part])
    return tensor


def _write(folder: str, manifest: Manifest, index: Shape, chunk: Any) -> tuple[Shape, Tensor]:
    tensor = upload(chunk).astype(manifest.dtype, copy=False)
    require_current(tensor.device, "save part of an array")
    declared = {"names": [manifest.token], "dtypes": [tensor.dtype], "shapes": [tensor.shape]}
    path = manifest.part(folder, index)
    writer = call("ArrayFileCreate", device=tensor.device, path=path, format=manifest.format, **declared)
    return tensor.shape, call("ArrayFileCommit", call("ArrayFileWrite", writer, [tensor], names=[manifest.token]))


def _newest_manifest(folder: str, devices: Sequence[Device]) -> Manifest | None:
    """Workers with disks of their own may have missed a save."""
    found = []
    for device in devices if not folder.lower().endswith((".npy", ".npz", ".safetensors", ".json")) else ():
        with contextlib.suppress(*OUT_OF_REACH):
            text = Checkpoint(posixpath.join(folder, _MANIFEST), [device]).metadata().get(_MANIFEST_KEY, "")
            try:
                found.append(Manifest(**json.loads(text)))
            except (TypeError, ValueError):
                raise errors.DataLossError(f"{_MANIFEST} in {folder!r} on {device} describes no saved array.") from None
    return max(found, key=lambda manifest: manifest.generation, default=None)


def _load_parts(folder: str, manifest: Manifest, devices: Sequence[Device]) -> da.Array:
    """A part goes to a worker that can see it: any on a shared disk, and otherwise its writer."""
    chunks, dtype = tuple(map(tuple, manifest.chunks)), dtypes.as_dtype(manifest.dtype)
    writer_of = dict(zip(indices_of(chunks), manifest.writers, strict=True))
    samples = {writer: manifest.part(folder, index) for index, writer in writer_of.items()}
    readers = {writer: tuple(it for it in devices if _has(it, path, manifest)) for writer, path in samples.items()}
    for writer, path in samples.items():
        if not readers[writer]:
            raise errors.FileMissingError(
                f"None of the {len(devices)} devices has {path!r} as it was saved. Add the worker that wrote it, or "
                "copy its files to another."
            )

    def task(index: Shape) -> tuple[Any]:
        shape = tuple(sizes[at] for sizes, at in zip(chunks, index, strict=True))
        return (functools.partial(_read, manifest.part(folder, index), manifest.token, dtype, shape),)

    return source_array("load", map(task, writer_of), chunks, dtype, lambda index: readers[writer_of[index]])


def _has(device: Device, path: str, manifest: Manifest) -> bool:
    with contextlib.suppress(*OUT_OF_REACH):
        return manifest.token in Checkpoint(path, [device]).names
    return False
