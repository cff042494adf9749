"""The tasks from which tensors first come, and `from_array`."""

import itertools
import math
import operator
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks, slices_from_chunks
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from dask.utils import parse_bytes

from teletensor.client.dask.metas import NOT_PICKLABLE, TASK_DEVICE, TensorMeta, running_on
from teletensor.client.dask.workers import chosen_devices, device_at, free_bytes, living, position_of
from teletensor.client.dispatch.handles import Device
from teletensor.client.ndarray.tensor import Tensor
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidTypeError
from teletensor.common.specs import Shape

# A chunk of this size keeps a worker busy for far longer than the client takes to issue its ops.
_AUTO_BYTES = 32 << 20
_MIN_AUTO_BYTES = 64 << 10
_CHUNKS_PER_WORKER = 16  # That many fit in its free memory, which leaves room for temporaries and halos.


@dataclass(frozen=True, eq=False)
class Source:
    """The function of a task that makes a chunk on a device.

    It has a position and no one device, so that the chunks of a lost worker can be made on those that are left.

    Attributes:
        devices: None means those that the rest of the graph uses.
        is_repeatable: Whether it is known to give the same chunk each time.
    """

    make: Callable[..., Any]
    position: float
    devices: tuple[Device, ...] | None = None
    is_repeatable: bool = True

    def __call__(self, *args: Any) -> Any:
        if TASK_DEVICE.get() is not None:
            return self.make(*args)
        devices = self.devices or chosen_devices()  # This is one of Dask's own schedulers.
        with running_on(device_at(self.position, living(devices) or devices)):
            return self.make(*args)

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex

    def __reduce__(self) -> NoReturn:
        raise InvalidTypeError(NOT_PICKLABLE)


def from_array(x: Any, chunks: Any = "auto", devices: Any = None) -> da.Array:
    """A Dask array whose chunks are tensors, spread over the devices in runs of neighbours.

    Nothing is uploaded until it is computed, and then anew each time, unless it is persisted.

    Args:
        x: An array, a tensor, a Dask array, or anything that `dask.array.from_array` takes. An array or tensor is
            taken as it is now. A memory map, or a dataset of HDF5 or Zarr, is read chunk by chunk when it is needed.
        chunks: As Dask takes them. With "auto" a Dask array keeps its own.
        devices: By default, all of the current session's.
    """
    targets = tuple(x.device.session.devices) if devices is None and isinstance(x, Tensor) else chosen_devices(devices)
    if isinstance(x, da.Array):
        parts = x if _is_auto(chunks) else x.rechunk(chunks)
        tasks = ((upload, TaskRef((parts.name, *index))) for index in indices_of(parts.chunks))
        return source_array("upload", tasks, parts.chunks, dtypes.as_dtype(x.dtype), targets, [parts])
    if isinstance(x, Tensor):
        x = x.copy()
    elif type(x) is np.ndarray or not all(hasattr(x, name) for name in ("shape", "dtype", "__getitem__")):
        x = np.array(x)
    elif hasattr(x, "__array_ufunc__") and not isinstance(x, np.memmap):
        return from_array(da.asarray(_unmasked(x)), chunks_for(chunks, x.shape, x.dtype, targets), targets)
    dtype = dtypes.as_dtype(x.dtype)
    sizes = chunks_for(chunks, x.shape, dtype, targets)
    parts = ((_Upload(x, index),) for index in slices_from_chunks(sizes))
    return source_array("upload", parts, sizes, dtype, targets)


def upload(value: Any) -> Tensor:
    """`value` on the device of the running task."""
    device = TASK_DEVICE.get()
    assert device is not None
    tensor: Tensor = value.to_device(device) if isinstance(value, Tensor) else device.session.put(_unmasked(value))
    return tensor


def _unmasked(value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidTypeError("A tensor has no mask. Fill the masked array first, as with x.filled(np.nan).")
    return value


@dataclass(frozen=True, eq=False)
class _Upload:
    whole: Any
    index: tuple[slice, ...]

    def __call__(self) -> Tensor:
        return upload(self.whole[self.index])


def source_array(
    label: str,
    tasks: Iterator[tuple[Any, ...]],
    chunks: tuple[Shape, ...],
    dtype: DType,
    devices: tuple[Device, ...] | Callable[[Shape], tuple[Device, ...]],
    dependencies: Sequence[da.Array] = (),
) -> da.Array:
    """`tasks` has a function and its arguments for each chunk, in row-major order."""
    name, numblocks = f"{label}-{uuid.uuid4().hex}", tuple(map(len, chunks))
    layer = {}
    for index, (make, *args) in zip(indices_of(chunks), tasks, strict=True):
        source = Source(make, position_of(index, numblocks), devices(index) if callable(devices) else devices)
        layer[name, *index] = Task((name, *index), source, *args)
    graph = HighLevelGraph.from_collections(name, layer, dependencies=dependencies)
    return da.Array(graph, name, chunks, meta=TensorMeta.of(len(chunks), dtype))


def indices_of(chunks: Sequence[Sequence[int]]) -> Iterator[Shape]:
    return itertools.product(*(range(len(sizes)) for sizes in chunks))


def chunks_for(chunks: Any, shape: Shape, dtype: DType, devices: Sequence[Device]) -> tuple[Shape, ...]:
    """Dask's "auto" would be 128 MiB whatever the workers have, and would leave all of a smaller array to one."""
    limit = None
    if "auto" in repr(chunks):
        alive = living(devices) or devices
        configured = parse_bytes(dask.config.get("array.chunk-size"))
        most = min(_AUTO_BYTES, configured, min(map(free_bytes, alive)) / _CHUNKS_PER_WORKER)
        limit = int(max(most, min(_MIN_AUTO_BYTES, configured)))
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        if _is_auto(chunks) and shape and 0 < row_bytes <= limit and shape[0] >= len(alive):
            # Whole rows are contiguous in files, and tall QR needs them. Each device gets equally many chunks.
            count = min(shape[0], len(alive) * math.ceil(shape[0] / (limit // row_bytes) / len(alive)))
            bounds = [shape[0] * at // count for at in range(count + 1)]
            chunks = (tuple(map(operator.sub, bounds[1:], bounds)), *shape[1:])
    normalized: tuple[Shape, ...] = normalize_chunks(chunks, shape, limit=limit, dtype=dtype)
    return normalized


def _is_auto(chunks: Any) -> bool:
    return isinstance(chunks, str) and chunks == "auto"
