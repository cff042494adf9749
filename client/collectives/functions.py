"""The public functions. Each checks all of its arguments before it sends anything."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from teletensor.client.arrays.arguments import integer
from teletensor.client.collectives import exchanges
from teletensor.client.collectives.backends import Backend
from teletensor.client.collectives.exchanges import Row
from teletensor.client.collectives.packing import groups_of
from teletensor.client.collectives.parts import Nest, Parts, Path, backend_for, check_devices, not_a_tensor
from teletensor.client.collectives.reductions import Reduction, reduction_named
from teletensor.client.dispatch.dispatcher import naming
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError


def all_reduce(parts: Iterable[Any], op: str = "sum") -> list[Any]:
    """Combines the parts element by element, and gives each of their devices the result. See docs/distributed.md.

    Args:
        parts: For each device a tensor, or a list, tuple or dict of them. They may be `tele` tensors.
        op: "sum", "mean", "prod", "max" or "min". The result keeps the dtype.
    """
    with naming("all_reduce"):
        given = Parts(parts)
        given.check_match()
        reduction = _reduction_for(given, op)
    return _run(given, lambda rows: exchanges.all_reduce(given.backend, rows, given.devices, reduction))


def all_gather(parts: Iterable[Any], axis: int = 0) -> list[Any]:
    """Gives each part's device all the parts, joined along `axis`. Their sizes may differ along that axis."""
    with naming("all_gather"):
        given, axis = Parts(parts), integer(axis, "axis")
        given.check_axis(axis)
        given.check_match(free_axis=axis)
    return _run(given, lambda rows: exchanges.all_gather(given.backend, rows, given.devices, axis))


def reduce_scatter(parts: Iterable[Any], axis: int = 0, *, op: str = "sum") -> list[Any]:
    """As `all_reduce`, but each part's device gets only its piece of the result, as `np.array_split` cuts `axis`."""
    with naming("reduce_scatter"):
        given, axis = Parts(parts), integer(axis, "axis")
        given.check_axis(axis)
        given.check_match()
        reduction = _reduction_for(given, op)
    return _run(given, lambda rows: exchanges.reduce_scatter(given.backend, rows, given.devices, axis, reduction))


def broadcast(x: Any, devices: Iterable[Any]) -> list[Any]:
    """Gives each of the devices its own copy of a tensor, or of a nest of them.

    Arrays on the client are uploaded once, to the first of the devices.
    """
    with naming("broadcast"):
        if isinstance(devices, str) or not isinstance(devices, Iterable):
            raise InvalidTypeError(f"`devices` is a list of devices, not {devices!r:.80}")
        if not (names := list(devices)) or any(name is None for name in names):
            raise InvalidArgumentError(f"`devices` must name one device or more, but is {names!r:.80}")
        nest = Nest(x, "x")
        backend = backend_for(nest.leaves.values())
        tensors = {path: backend.tensor(leaf) for path, leaf in nest.leaves.items()}
        sources = [backend.device_of(tensor) for tensor in tensors.values() if tensor is not None]
        targets = [backend.find_device(name, sources[0] if sources else None) for name in names]
        check_devices(targets, "devices")
        if any(source.session is not targets[0].session for source in sources):
            raise InvalidArgumentError("`x` and `devices` belong to different sessions")
        for path, leaf in nest.leaves.items():
            if tensors[path] is None:
                if not backend.is_local(leaf):
                    raise not_a_tensor(nest, path)
                tensors[path] = backend.upload(leaf, targets[0])
    columns = {path: [tensor] for path, tensor in tensors.items()}
    copies = _in_groups(backend, columns, lambda rows: exchanges.broadcast(backend, rows[0], targets))
    return [
        nest.holding({path: backend.like(column[index], tensors[path]) for path, column in copies.items()})
        for index in range(len(targets))
    ]


def _reduction_for(parts: Parts, op: str) -> Reduction:
    reduction = reduction_named(op)
    for path, column in {column[0].dtype: (path, column) for path, column in parts.columns.items()}.values():
        reduction.check(parts.backend.dtype_of(column[0]), parts.name_of(path))
    return reduction


def _run(parts: Parts, exchange: Callable[[list[Row]], list[Row]]) -> list[Any]:
    return parts.holding(_in_groups(parts.backend, parts.columns, exchange))


def _in_groups(
    backend: Backend, columns: Mapping[Path, Sequence[Any]], exchange: Callable[[list[Row]], list[Row]]
) -> dict[Path, Sequence[Any]]:
    results: dict[Path, Sequence[Any]] = {}
    for paths in groups_of(backend, columns):
        rows = exchange(list(zip(*map(columns.__getitem__, paths), strict=True)))
        results.update(zip(paths, zip(*rows, strict=True), strict=True))
    return results
