"""`load` and `save`. Workers read and write the files, and the client sees only names, dtypes and shapes.

Both move tensors in batches and issue only a little ahead. So progress shows, Ctrl-C stops the workers soon, and a
writer holds few tensors of other workers at a time.
"""

import contextlib
import difflib
import itertools
import json
import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, TypeAlias

from teletensor.client.arrays.calls import call, call_all
from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.variable import Variable
from teletensor.client.support import progress
from teletensor.client.tensor.interpreter import refuse_in_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.common import dtypes, errors
from teletensor.common.ops.families.files import SAVED_DTYPES
from teletensor.common.specs import TensorSpec, spec_of

FilePath: TypeAlias = str | os.PathLike[str]
Placement: TypeAlias = DeviceLike | Mapping[str, DeviceLike | None] | Callable[[str], DeviceLike | None] | None

_BATCH_BYTES = 16 << 20
_BATCH_TENSORS = 1024
_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}
_OUT_OF_REACH = (errors.FileMissingError, errors.FailedPreconditionError, errors.PermissionDeniedError)


class _OpenFile(NamedTuple):
    reader: Tensor
    contents: dict[str, Any]


class _Step(NamedTuple):
    """One output of an issued op, and how many bytes the op moves."""

    output: Tensor
    nbytes: int


def load(path: FilePath, device: Placement = None, *, names: Iterable[str] | None = None) -> Any:
    """Reads a safetensors file into a dict of tensors by name, or an .npy file into one tensor, and waits for that.

    Args:
        path: A file in the `--data-dir` of each worker that gets one of its tensors.
        device: One device, a mapping from names to devices, or a function of the name. Where it gives none, a tensor
            goes to the scope's device, else to the first one whose worker has the file.
        names: The tensors to read. By default, all.
    """
    refuse_in_trace("load a file", "Load it outside, and use its tensors inside")
    path = _as_text(path)
    first = _open_on_any(path, _candidates(device))
    home, stored = first.reader.device, first.contents["tensors"]
    is_npy = first.contents["format"] == "npy"
    specs = _select(path, stored, None if is_npy else names)
    place = _placement(device, stored)
    shares: dict[Device, dict[str, TensorSpec]] = {}
    for name, spec in specs.items():
        target = place(PurePath(path).stem if is_npy else name)
        shares.setdefault(_requested(target) or home, {})[name] = spec
    readers = {target: first.reader if target is home else _open_same(path, target, first) for target in shares}
    tensors: dict[str, Tensor] = {}

    def reads(target: Device) -> Iterator[_Step]:
        for batch in _batches(shares[target]):
            values = call_all("ArrayFileRead", readers[target], **_declaration(batch))
            tensors.update(zip(batch, values, strict=True))
            yield _Step(values[0], _nbytes(batch))

    in_turns = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*map(reads, shares))))
    _follow(in_turns, 2 * len(shares), f"Loading {PurePath(path).name}", _nbytes(specs))
    return tensors[""] if is_npy else {name: tensors[name] for name in specs}


def save(tensors: Mapping[str, Any], path: FilePath, device: DeviceLike | None = None) -> Device:
    """Writes a safetensors file in one atomic step, waits until it is on disk, and returns the device that wrote it.

    Args:
        tensors: Tensors, variables or NumPy arrays by name, on any devices.
        path: A file in the `--data-dir` of the worker that writes. Missing folders are made.
        device: Whose worker writes. By default the scope's, else the one that holds the most bytes.
    """
    refuse_in_trace("save a file", "Return the tensors, and save them outside")
    if not isinstance(tensors, Mapping):
        raise errors.InvalidTypeError(f"save takes a dict of tensors by name and then a path, not {tensors!r:.80}.")
    path = _as_text(path)
    if path.lower().endswith((".npy", ".npz")):
        raise errors.InvalidArgumentError(f"save writes safetensors, which NumPy would not find in {path!r}.")
    remote = [value for value in tensors.values() if isinstance(value, Tensor | Variable)]
    evaluator = remote[0].evaluator if remote and not isinstance(device, Device) else evaluator_for(device)
    held: Counter[Device] = Counter()
    for value in remote:
        held[value.device] += value.size * value.dtype.itemsize
    target = evaluator.placer.requested(device) or max(held, key=held.__getitem__, default=evaluator.placer.first)
    values = {name: _snapshot(name, value, target) for name, value in tensors.items()}
    specs = {name: spec_of(value.dtype, value.shape, "") for name, value in values.items()}

    def writes() -> Iterator[_Step]:
        writer = call("ArrayFileCreate", device=target, path=path, **_declaration(specs))
        for batch in _batches(specs):
            moved = (values.pop(name).to_device(target) for name in batch)
            writer = call("ArrayFileWrite", writer, list(moved), names=list(batch))
            yield _Step(writer, _nbytes(batch))
        yield _Step(call("ArrayFileCommit", writer), 0)

    _follow(writes(), 2, f"Saving {PurePath(path).name}", _nbytes(specs))
    return target


def _as_text(path: FilePath) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise errors.InvalidTypeError(f"A path is a string or a Path, not {path!r:.80}.")
    return os.fsdecode(path)


def _requested(device: DeviceLike | None) -> Device | None:
    return evaluator_for(device).placer.requested(device)


def _candidates(device: Placement) -> list[Device]:
    """The devices to try for the file. Its names must be read before a mapping or function can place them."""
    if not (isinstance(device, Mapping) or callable(device)) and (only := _requested(device)):
        return [only]
    named = device.values() if isinstance(device, Mapping) else ()
    placer = evaluator_for(next((given for given in named if isinstance(given, Device)), None)).placer
    return list(dict.fromkeys([placer.requested(None) or placer.first, *placer.devices]))


def _placement(device: Placement, stored: Mapping[str, Any]) -> Callable[[str], DeviceLike | None]:
    if not isinstance(device, Mapping):
        return device if callable(device) else lambda _: device

    def look_up(name: str) -> DeviceLike | None:
        with contextlib.suppress(KeyError):
            return device[name]
        # Unused keys are fine, since one mapping may serve several files. Beside unmapped names they suggest a typo.
        for key in device.keys() - stored.keys():
            raise errors.NotFoundError(f"`device` leaves out {name!r}, and has {key!r}, which is not in the file.")
        return None

    return look_up


def _open(path: str, device: Device) -> _OpenFile:
    reader, index = call_all("ArrayFileOpen", device=device, path=path)
    return _OpenFile(reader, json.loads(index.numpy().tobytes()))


def _open_on_any(path: str, devices: Sequence[Device]) -> _OpenFile:
    refusals = []
    for device in devices:
        try:
            return _open(path, device)
        except (*_OUT_OF_REACH, errors.UnavailableError) as error:
            refusals.append(type(error)(*error.args))  # Its traceback would keep all loaded tensors in a cycle.
    # The error of a worker that has no data folder is the least useful.
    raise min(refusals, key=lambda error: isinstance(error, errors.FailedPreconditionError))


def _open_same(path: str, device: Device, first: _OpenFile) -> Tensor:
    remedy = "Each worker reads its own tensors, so give them one folder or equal copies, or load and use to_device."
    try:
        reader, contents = _open(path, device)
    except _OUT_OF_REACH as error:
        raise type(error)(f"{error} {remedy}") from None
    if contents != first.contents:
        raise errors.FailedPreconditionError(
            f"{path!r} differs between {first.reader.device} and {device}, or has just been replaced. {remedy}"
        )
    return reader


def _select(path: str, stored: Mapping[str, Any], names: Iterable[str] | None) -> dict[str, TensorSpec]:
    specs = {}
    for name in stored if names is None else _listed(names):
        if not isinstance(name, str) or name not in stored:
            close = difflib.get_close_matches(str(name), stored) or list(stored)[:3]
            raise errors.NotFoundError(f"{path!r} has no tensor {name!r}. Among its {len(stored)} are: {close}.")
        dtype, shape = stored[name]
        if dtype not in _DTYPES:
            raise errors.UnimplementedError(
                f"{name!r} in {path!r} is {dtype}, which is not a dtype that tensors have. Select others with `names`."
            )
        try:
            specs[name] = spec_of(_DTYPES[dtype], tuple(shape), "")
        except errors.InvalidArgumentError as error:
            raise errors.InvalidArgumentError(f"Cannot load {name!r} from {path!r}: {error}.") from None
    return specs


def _listed(names: Any) -> Iterable[Any]:
    return names if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def _snapshot(name: object, value: Any, target: Device) -> Tensor:
    """The value now, whatever other threads write while the save goes on."""
    if not isinstance(name, str):
        raise errors.InvalidTypeError(f"A tensor's name is a string, not {name!r:.80}.")
    if isinstance(value, Mapping):
        raise errors.InvalidTypeError(f"{name!r} is a dict, but a file is flat. Join the keys, as in '{name}.weight'.")
    try:
        value = value.read_value() if isinstance(value, Variable) else value
        tensor: Tensor = (
            Tensor(value.snapshot(), value.evaluator)
            if isinstance(value, Tensor)
            else evaluator_for(target).put(value, target)
        )
    except errors.InvalidArgumentError as error:
        raise type(error)(f"Cannot save {name!r}: {error}") from None
    if tensor.dtype not in SAVED_DTYPES:
        raise errors.InvalidTypeError(f"{name!r} is {dtypes.name_of(tensor.dtype)}, which safetensors lacks. Cast it.")
    return tensor


def _batches(specs: Mapping[str, TensorSpec]) -> Iterator[dict[str, TensorSpec]]:
    batch: dict[str, TensorSpec] = {}
    size = 0
    for name, spec in specs.items():
        if batch and (size + spec.nbytes > _BATCH_BYTES or len(batch) == _BATCH_TENSORS):
            yield batch
            batch, size = {}, 0
        batch[name] = spec
        size += spec.nbytes
    if batch:
        yield batch


def _declaration(specs: Mapping[str, TensorSpec]) -> dict[str, Any]:
    values = specs.values()
    return {"names": list(specs), "dtypes": [it.dtype for it in values], "shapes": [it.shape for it in values]}


def _nbytes(specs: Mapping[str, TensorSpec]) -> int:
    return sum(spec.nbytes for spec in specs.values())


def _follow(steps: Iterator[_Step], ahead: int, label: str, total: int) -> None:
    """Issues `steps` with at most `ahead` of them unfinished, and waits for them all."""
    issued: deque[_Step] = deque()

    def run(transfer: progress.Transfer) -> None:
        issued.extend(itertools.islice(steps, ahead))
        while issued:
            _wait(issued[0].output)
            transfer.done += issued.popleft().nbytes
            issued.extend(itertools.islice(steps, 1))

    try:
        progress.show(label, total, run)
    except errors.Error:
        for step in issued:  # Otherwise their failures would be raised again when the session closes.
            with contextlib.suppress(errors.Error):
                _wait(step.output)
        raise
    finally:
        for step in issued:  # A traceback can keep the writer's handle alive, and with it the temporary file.
            step.output.root.handle.release()


def _wait(tensor: Tensor) -> None:
    tensor.evaluator.dispatcher.wait(tensor.root.handle)
