"""`save`, by which one worker writes tensors from anywhere to one file."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from teletensor.client.arrays.calls import call
from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.checkpoints import steps
from teletensor.client.state.checkpoints.files import FilePath, as_text, require_current
from teletensor.client.state.variable import Variable
from teletensor.client.tensor.interpreter import refuse_in_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.common import dtypes, errors
from teletensor.common.ops.families.files import DTYPES_BY_FORMAT, encode_metadata, is_text
from teletensor.common.specs import spec_of

_MAX_METADATA_BYTES = 8 << 20  # It shares the attrs of one op with the names and shapes.
_MAX_DEPTH = 100


def save(
    tensors: Any, path: FilePath, device: DeviceLike | None = None, *, metadata: Mapping[str, str] | None = None
) -> Device:
    """Writes a file in one atomic step, waits until it is on disk, and returns the device that wrote it.

    Args:
        tensors: A dict of tensors, variables or NumPy arrays, on any devices. The keys of nested dicts are joined with
            dots. For an .npy file, one tensor.
        path: A file in the `--data-dir` of the worker that writes. It is safetensors unless its name ends in .npy or
            .npz. Missing folders are made.
        device: Whose worker writes. By default the scope's, else the one that holds the most bytes.
        metadata: Strings by name, for a safetensors file.
    """
    refuse_in_trace("save a file", "Return the tensors, and save them outside")
    if isinstance(tensors, str | PurePath):
        raise errors.InvalidTypeError(f"save takes a dict of tensors, or one, and then a path, not {tensors!r:.80}.")
    path = as_text(path)
    format = path[-3:].lower() if path.lower().endswith((".npy", ".npz")) else "safetensors"
    named, options = _named(tensors, path, format), _options(format, metadata)
    remote = [value for value in named.values() if isinstance(value, Tensor | Variable)]
    evaluator = remote[0].evaluator if remote and not isinstance(device, Device) else evaluator_for(device)
    held: Counter[Device] = Counter()
    for value in remote:
        held[value.device] += value.size * value.dtype.itemsize
    target = evaluator.placer.requested(device) or max(held, key=held.__getitem__, default=evaluator.placer.first)
    if options:
        require_current(target, "save metadata" if "metadata" in options else f"save an .{format} file")
    values = {name: _snapshot(name, value, target, format) for name, value in named.items()}
    specs = {name: spec_of(value.dtype, value.shape, "") for name, value in values.items()}

    def writes() -> Iterator[steps.Step]:
        writer = call("ArrayFileCreate", device=target, path=path, **steps.declaration(specs), **options)
        for batch in steps.batches(specs):
            moved = (values.pop(name).to_device(target) for name in batch)
            writer = call("ArrayFileWrite", writer, list(moved), names=list(batch))
            yield steps.Step(writer, steps.total_bytes(batch))
        yield steps.Step(call("ArrayFileCommit", writer), 0)

    steps.follow(writes(), 2, f"Saving {PurePath(path).name}", steps.total_bytes(specs))
    return target


def _named(tensors: Any, path: str, format: str) -> dict[str, Any]:
    if format == "npy":
        if isinstance(tensors, Mapping):
            raise errors.InvalidTypeError(f"{path!r} can hold one tensor. For a dict, use .npz or .safetensors.")
        return {PurePath(path).stem.encode(errors="replace").decode(): tensors}
    if not isinstance(tensors, Mapping):
        raise errors.InvalidTypeError(
            f"For {path!r}, save takes a dict of tensors by name, not {tensors!r:.80}. One tensor goes to an .npy file."
        )
    return flat_names(tensors)


def flat_names(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Joins the keys of nested dicts with dots."""
    named: dict[str, Any] = {}
    for name, value in _leaves(tensors, ()):
        if name in named:
            raise errors.InvalidArgumentError(f"Two tensors are named {name!r} once nested keys are joined with dots.")
        named[name] = value
    return named


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """A list of dicts, such as a model's layers, is keyed by position. Any other list is one array."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
        value = {str(position): item for position, item in enumerate(value)}
    if not isinstance(value, Mapping):
        yield ".".join(keys), value
        return
    if len(keys) > _MAX_DEPTH:
        raise errors.InvalidArgumentError(f"{keys[0]!r} holds itself, or is nested more than {_MAX_DEPTH} deep.")
    for key, item in value.items():
        if not isinstance(key, str):
            raise errors.InvalidTypeError(f"A tensor's name is a string, not {key!r:.80}.")
        yield from _leaves(item, (*keys, key))


def _options(format: str, metadata: Any) -> dict[str, Any]:
    """The attrs of `ArrayFileCreate` that differ from their defaults."""
    if not (metadata is None or isinstance(metadata, Mapping)):
        raise errors.InvalidTypeError(f"`metadata` is a dict of strings by name, not {metadata!r:.80}.")
    if not metadata:
        return {} if format == "safetensors" else {"format": format}
    if format != "safetensors":
        raise errors.InvalidArgumentError(f"An .{format} file has no place for `metadata`. Use .safetensors.")
    for key, value in metadata.items():
        if not (is_text(key) and is_text(value)):
            raise errors.InvalidTypeError(
                f"`metadata` holds only strings that are valid UTF-8, but has {key!r:.80}: {value!r:.80}. Convert "
                "other values with str or json.dumps."
            )
    pieces = encode_metadata(metadata)
    if sum(map(len, pieces)) > _MAX_METADATA_BYTES:
        raise errors.ResourceExhaustedError(f"`metadata` may take {_MAX_METADATA_BYTES >> 20} MiB as JSON.")
    return {"metadata": pieces}


def _snapshot(name: str, value: Any, target: Device, format: str) -> Tensor:
    """The value now, whatever other threads write while the save goes on."""
    try:
        value = value.read_value() if isinstance(value, Variable) else value
        tensor: Tensor = (
            Tensor(value.snapshot(), value.evaluator)
            if isinstance(value, Tensor)
            else evaluator_for(target).put(value, target)
        )
    except errors.InvalidArgumentError as error:
        raise type(error)(f"Cannot save {name!r}: {error}") from None
    if tensor.dtype not in DTYPES_BY_FORMAT[format]:
        other = "npz" if format == "safetensors" else "safetensors"
        raise errors.InvalidTypeError(
            f"{name!r} is {dtypes.name_of(tensor.dtype)}, which the {format} format lacks. Cast it, or use .{other}."
        )
    return tensor
