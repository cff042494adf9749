"""What users pass to a collective: checked, laid out as a table, and given back in the same nests."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from teletensor.client.collectives.backends import BACKENDS, Backend
from teletensor.client.dispatch.handles import Device
from teletensor.client.support import trees
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.rules import axis_index

Path: TypeAlias = tuple[Any, ...]


class Nest:
    """One nest's leaves by their paths. None, as for a parameter without a gradient, is no leaf and stays None."""

    def __init__(self, nest: Any, name: str) -> None:
        leaves: list[Any] = []
        self.name = name
        self._structure = trees.flatten(nest, leaves)
        self._paths = list(_paths_in(self._structure, ()))
        self.leaves = {path: leaf for path, leaf in zip(self._paths, leaves, strict=True) if leaf is not None}

    def name_of(self, path: Path) -> str:
        return self.name + "".join(f"[{key!r}]" for key in path)

    def holding(self, leaves: Mapping[Path, Any]) -> Any:
        return trees.unflatten(self._structure, map(leaves.get, self._paths))


class Parts:
    """Nests that match, each on a device of its own. Dicts match by key, in any order.

    Attributes:
        columns: For each path, the tensor of each device.
    """

    def __init__(self, parts: Iterable[Any]) -> None:
        if not isinstance(parts, list | tuple | Iterator | type({}.values())):
            raise InvalidTypeError(f"`parts` is a list with a tensor or nest for each device, not a {_kind_of(parts)}")
        self._nests = [Nest(part, f"parts[{index}]") for index, part in enumerate(parts)]
        if not self._nests:
            raise InvalidArgumentError("`parts` is empty. It needs a tensor or nest for each device")
        first = self._nests[0]
        for nest in self._nests[1:]:
            _check_same_paths(first, nest)
        self.backend = backend_for(first.leaves.values())
        self.columns = {path: [self._tensor(nest, path) for nest in self._nests] for path in first.leaves}
        self.devices = [self._device(index) for index in range(len(self._nests))] if self.columns else []
        check_devices(self.devices, "parts")

    def check_match(self, free_axis: int | None = None) -> None:
        """The tensors of a column must have one dtype, and one shape apart from `free_axis`."""
        for path, (first, *others) in self.columns.items():
            dtype, shape = first.dtype, first.shape
            for nest, x in zip(self._nests[1:], others, strict=True):
                if x.dtype != dtype:
                    raise InvalidTypeError(f"{nest.name_of(path)} is {x.dtype}, but {self.name_of(path)} is {dtype}")
                if x.shape != shape and not (free_axis is not None and _can_join(shape, x.shape, free_axis)):
                    raise InvalidArgumentError(
                        f"{nest.name_of(path)} has shape {tuple(x.shape)}, but {self.name_of(path)} has {tuple(shape)}"
                    )

    def check_axis(self, axis: int) -> None:
        for path, (x, *_) in self.columns.items():
            if not -x.ndim <= axis < x.ndim:
                hint = "" if x.ndim else ". Give it an axis with x[None]"
                raise InvalidArgumentError(f"{self.name_of(path)} of shape {tuple(x.shape)} has no axis {axis}{hint}")

    def name_of(self, path: Path) -> str:
        return self._nests[0].name_of(path)

    def holding(self, columns: Mapping[Path, Sequence[Any]]) -> list[Any]:
        like = self.backend.like
        return [
            nest.holding({path: like(column[index], self.columns[path][index]) for path, column in columns.items()})
            for index, nest in enumerate(self._nests)
        ]

    def _tensor(self, nest: Nest, path: Path) -> Any:
        if (tensor := self.backend.tensor(nest.leaves[path])) is None:
            raise not_a_tensor(nest, path)
        return tensor

    def _device(self, index: int) -> Device:
        devices = {self.backend.device_of(column[index]): path for path, column in self.columns.items()}
        (device, path), *others = devices.items()
        if others:
            name_of = self._nests[index].name_of
            raise InvalidArgumentError(
                f"a part lies on one device, but {name_of(path)} is on {device} and {name_of(others[0][1])} is on "
                f"{others[0][0]}"
            )
        return device


def backend_for(leaves: Iterable[Any]) -> Backend:
    """The first leaf that is not NumPy's or Python's decides."""
    own, *others = BACKENDS
    leaf = next((leaf for leaf in leaves if not own.is_local(leaf)), None)
    return next((it for it in others if it.is_local(leaf) or it.tensor(leaf) is not None), own)


def check_devices(devices: Sequence[Device], name: str) -> None:
    positions: dict[Device, int] = {}
    for index, device in enumerate(devices):
        if device.session is not devices[0].session:
            raise InvalidArgumentError(f"{name}[0] and {name}[{index}] belong to different sessions")
        if (earlier := positions.setdefault(device, index)) != index:
            raise InvalidArgumentError(f"{name}[{earlier}] and {name}[{index}] have the same device, {device}")


def not_a_tensor(nest: Nest, path: Path) -> InvalidTypeError:
    return InvalidTypeError(
        f"{nest.name_of(path)} is a {_kind_of(nest.leaves[path])}. Collectives take dense tensors on workers, "
        "alone or in lists, tuples and dicts, and either all tt.Tensor or all on tele devices"
    )


def _kind_of(value: Any) -> str:
    return f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}".removeprefix("builtins.")


def _paths_in(structure: trees.Branch | None, path: Path) -> Iterator[Path]:
    if structure is None:
        yield path
        return
    for key, child in zip(structure.keys or range(len(structure.children)), structure.children, strict=True):
        if child is None:
            yield *path, key
        else:
            yield from _paths_in(child, (*path, key))


def _check_same_paths(first: Nest, second: Nest) -> None:
    if first.leaves.keys() != second.leaves.keys():
        has, lacks = (first, second) if first.leaves.keys() - second.leaves.keys() else (second, first)
        path = next(path for path in has.leaves if path not in lacks.leaves)
        raise InvalidArgumentError(f"{has.name_of(path)} is a tensor, but {lacks.name_of(path)} is not")


def _can_join(first: Sequence[int], second: Sequence[int], axis: int) -> bool:
    axis = axis_index(axis, len(first))
    return len(first) == len(second) and (first[:axis], first[axis + 1 :]) == (second[:axis], second[axis + 1 :])
