"""`load` and `load_metadata`. A load checks every file, name and index before it reads the first tensor."""

import contextlib
import difflib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias

from teletensor.client.arrays.calls import call_all
from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.checkpoints import steps
from teletensor.client.state.checkpoints.files import Checkpoint, FilePath, as_text, require_current
from teletensor.client.tensor.indexing import items_of
from teletensor.client.tensor.interpreter import refuse_in_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.common import dtypes, errors, layout
from teletensor.common.dtypes import DType
from teletensor.common.ops.families.files import FLOAT8_DTYPES, PICKLED, encode_part
from teletensor.common.sizes import show_size
from teletensor.common.specs import Shape, TensorSpec, check_shape, spec_of

Placement: TypeAlias = DeviceLike | Mapping[str, DeviceLike | None] | Callable[[str], DeviceLike | None] | None

_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}


class _Read(NamedTuple):
    """The result for one tensor, its part as `ArrayFileRead` takes it, and whether it is just what the file has."""

    spec: TensorSpec
    part: str
    is_as_stored: bool


def load(
    path: FilePath,
    device: Placement = None,
    *,
    names: Iterable[str] | None = None,
    dtype: Any = None,
    index: Any = None,
) -> Any:
    """Reads a checkpoint into a dict of tensors by name, or an .npy file into one tensor, and waits for that.

    Each of `device`, `dtype` and `index` is one value, a mapping from names to values, or a function of the name.

    Args:
        path: A safetensors, .npy or .npz file, a Hugging Face model's folder, or an index of shards. It is in the
            `--data-dir` of each worker that gets one of its tensors.
        device: Where it gives none, a tensor goes to the scope's device, else to the first whose worker has the file.
        names: The tensors to read. By default, all.
        dtype: What to convert to. One floating dtype for all of a safetensors model spares its integers and booleans.
        index: Integers, slices, None and `...`, as in `np.s_[:, 2:4]`. Only that part is read.
    """
    refuse_in_trace("load a file", "Load it outside, and use its tensors inside")
    checkpoint = Checkpoint(as_text(path), _candidates(device))
    is_npy = checkpoint.format == "npy"
    labels = {name: PurePath(checkpoint.path).stem if is_npy else name for name in checkpoint.names}
    known = set(labels.values())
    device_of = _by_name("device", device, known)
    dtype_of, index_of = _by_name("dtype", dtype, known), _by_name("index", index, known)
    chosen = list(labels) if is_npy else _select(checkpoint, names)
    shares: dict[Device, dict[str, list[str]]] = {}
    for name in chosen:
        target = _requested(device_of(labels[name])) or checkpoint.home
        shares.setdefault(target, {}).setdefault(checkpoint.file_of(name), []).append(name)

    reads: dict[str, _Read] = {}
    for target, files in shares.items():
        for file, wanted in files.items():
            contents = checkpoint.open(file, target).contents
            spares_integers = contents["format"] == "safetensors" and not _varies(dtype)
            for name in wanted:
                label = labels[name]
                if name not in contents["tensors"]:
                    raise errors.NotFoundError(f"{checkpoint.path!r} puts {name!r} in {file!r}, which lacks it.")
                with _naming(label, file):
                    reads[name] = _plan(contents["tensors"][name], dtype_of(label), index_of(label), spares_integers)
        share = [reads[name] for wanted in files.values() for name in wanted]
        _check_share(checkpoint.path, target, share, contents.get("capacity"))

    tensors = _read(checkpoint, shares, reads)
    return tensors[""] if is_npy else {name: tensors[name] for name in chosen}


def load_metadata(path: FilePath) -> dict[str, str]:
    """The metadata of what `load` would read at `path`, from the first worker that has it. NumPy's files have none."""
    refuse_in_trace("load a file", "Load it outside, and use its metadata inside")
    return Checkpoint(as_text(path), _candidates(None)).metadata()


def _read(
    checkpoint: Checkpoint, shares: Mapping[Device, Mapping[str, list[str]]], reads: Mapping[str, _Read]
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}

    def steps_of(target: Device) -> Iterator[steps.Step]:
        for file, names in shares[target].items():
            reader = checkpoint.open(file, target).reader
            for batch in steps.batches({name: reads[name].spec for name in names}):
                attrs = steps.declaration(batch)
                if any(parts := [reads[name].part for name in batch]):
                    attrs["parts"] = parts
                values = call_all("ArrayFileRead", reader, **attrs)
                tensors.update(zip(batch, values, strict=True))
                yield steps.Step(values[0], steps.total_bytes(batch))

    in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(steps_of, shares))))
    total = sum(read.spec.nbytes for read in reads.values())
    steps.follow(in_turns, 2 * len(shares), f"Loading {PurePath(checkpoint.path).name}", total)
    return tensors


def _requested(device: DeviceLike | None) -> Device | None:
    return evaluator_for(device).placer.requested(device)


def _candidates(device: Placement) -> list[Device]:
    """The devices to try for the file. Its names must be read before a mapping or function can place them."""
    if not (isinstance(device, Mapping) or callable(device)) and (only := _requested(device)):
        return [only]
    named = device.values() if isinstance(device, Mapping) else ()
    placer = evaluator_for(next((given for given in named if isinstance(given, Device)), None)).placer
    return list(dict.fromkeys([placer.requested(None) or placer.first, *placer.devices]))


def _varies(argument: Any) -> bool:
    """A class such as `np.float32` can be called too, but is one dtype."""
    return isinstance(argument, Mapping) or (callable(argument) and not isinstance(argument, type))


def _by_name(keyword: str, argument: Any, names: Collection[str]) -> Callable[[str], Any]:
    if not isinstance(argument, Mapping):
        return argument if _varies(argument) else lambda _: argument
    unused = [key for key in argument if key not in names]

    def look_up(name: str) -> Any:
        with contextlib.suppress(KeyError):
            return argument[name]
        # Unused keys are fine, since one mapping may serve several files. Beside unmapped names they suggest a typo.
        for key in unused:
            raise errors.NotFoundError(f"`{keyword}` leaves out {name!r}, and has {key!r}, which is not in the file.")
        return None

    return look_up


def _select(checkpoint: Checkpoint, names: Any) -> list[str]:
    stored = checkpoint.names
    if names is None:
        return list(stored)
    chosen = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in chosen:
        if not isinstance(name, str) or name not in stored:
            close = difflib.get_close_matches(str(name), stored) or list(stored)[:3]
            raise errors.NotFoundError(
                f"{checkpoint.path!r} has no tensor {name!r}. Among its {len(stored)} are: {close}."
            )
    return list(dict.fromkeys(chosen))


@contextlib.contextmanager
def _naming(name: str, path: str) -> Iterator[None]:
    try:
        yield
    except errors.UnimplementedError as error:
        raise errors.UnimplementedError(f"{name!r} in {path!r} {error}") from None
    except errors.Error as error:
        raise type(error)(f"Cannot load {name!r} from {path!r}: {str(error).removesuffix('.')}.") from None


def _plan(entry: tuple[str, list[int]], dtype: Any, index: Any, spares_integers: bool) -> _Read:
    stored_as, sizes = entry
    result = _result_dtype(stored_as, None if dtype is None else dtypes.as_dtype(dtype), spares_integers)
    check_shape(stored := tuple(sizes))
    shape, part = (stored, "") if index is None else _part(stored, index)
    is_as_stored = not part and shape == stored and result is _DTYPES.get(stored_as)
    return _Read(spec_of(result, shape, ""), part, is_as_stored)


def _result_dtype(stored_as: str, wanted: DType | None, spares_integers: bool) -> DType:
    stored = _DTYPES.get(stored_as)
    if stored_as == PICKLED:
        raise errors.InvalidArgumentError(f"it holds {PICKLED}, which could run any code. Select others with `names`")
    if stored is None:
        if wanted is not None and stored_as in FLOAT8_DTYPES:
            return wanted
        remedy = "Convert it with `dtype`" if stored_as in FLOAT8_DTYPES else "Select others with `names`"
        raise errors.UnimplementedError(f"is {stored_as}, which is not a dtype that tensors have. {remedy}.")
    # A model's integers are positions, counts or packed weights, which rounding would spoil without a word.
    if wanted is None or (spares_integers and wanted in dtypes.INEXACT and stored not in dtypes.INEXACT):
        return stored
    if stored in dtypes.COMPLEX and wanted not in dtypes.COMPLEX:
        raise errors.InvalidTypeError(f"as {wanted} it would lose its imaginary part. Give `dtype` by name")
    return wanted


def _part(stored: Shape, index: Any) -> tuple[Shape, str]:
    """The shape of `tensor[index]`, and the positions that it takes along each stored axis."""
    items, is_basic = items_of(index)
    view = layout.indexed(stored, layout.row_major(stored).strides, 0, items) if is_basic else None
    if view is None:
        raise errors.InvalidTypeError(f"`index` is made of integers, slices, None and ..., not {index!r:.80}")
    per_axis = [item for item in items if item is not None]
    at = per_axis.index(...) if ... in per_axis else len(per_axis)
    before, after = per_axis[:at], per_axis[at + 1 :]
    per_axis = [*before, *[slice(None)] * (len(stored) - len(before) - len(after)), *after]
    whole = tuple(map(range, stored))
    picked = [axis[item] for axis, item in zip(whole, per_axis, strict=True)]
    part = tuple(taken if isinstance(taken, range) else range(taken, taken + 1) for taken in picked)
    return view[0], "" if part == whole else encode_part(part)


def _check_share(path: str, device: Device, share: list[_Read], capacity: int | None) -> None:
    if not all(read.is_as_stored for read in share):
        require_current(device, "load with `dtype` or `index`")
    needed = sum(read.spec.nbytes for read in share)
    if capacity is not None and needed > capacity:
        raise errors.ResourceExhaustedError(
            f"Loading {path!r} needs {show_size(needed)} on {device}, which can hold {show_size(capacity)}. Load less "
            "with `names`, `index` or `dtype`, use more devices, or raise the worker's --memory-limit."
        )
