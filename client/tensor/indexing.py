"""NumPy's rules for what stands between the brackets."""

import operator
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from teletensor.client.tensor.rearrangements import Index, Permute, Rearrangement
from teletensor.client.tensor.values import host_array
from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError
from teletensor.common.layout import BASIC_TYPES, spanned_by_ellipsis
from teletensor.common.specs import Shape

_ALL = slice(None)


class Indexable:
    """What indexing needs of an operand. It is not an `ABC`, whose `isinstance` would cost each op a microsecond."""

    __slots__ = ()

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @property
    @abstractmethod
    def shape(self) -> Any: ...

    @property
    @abstractmethod
    def known_shape(self) -> Shape | None:
        """The shape, if that takes no waiting."""

    @abstractmethod
    def rearranged(self, step: Rearrangement) -> Any:
        """A view of a tensor, and an op on anything else."""

    @abstractmethod
    def _stack(self, parts: list[Any], dtype: DType) -> Any:
        """Joins operands and arrays, of which this is one, along a new first axis."""

    @property
    def ndim(self) -> int:
        if (shape := self.shape) is None:
            raise FailedPreconditionError(f"The rank of {self!r} is not known. It depends on what is fed.")
        return len(shape)


IndexArray: TypeAlias = Indexable | HostArray


class Selection(NamedTuple):
    """An index with arrays in it, as `part[:, ..., *indices]` with `axis` colons. `part` is a view."""

    part: Any
    indices: list[IndexArray]
    axis: int


def items_of(index: Any) -> tuple[tuple[Any, ...], bool]:
    """Returns the items, with NumPy arrays and operands for those that are not basic, and whether all are basic."""
    items = index if isinstance(index, tuple) else (index,)
    if BASIC_TYPES.issuperset(map(type, items)):
        return items, True
    items = tuple(map(_item, items))
    return items, BASIC_TYPES.issuperset(map(type, items))


def select(x: Indexable, items: tuple[Any, ...]) -> Selection:
    if len(items) == 1 and known_shape_of(items[0]) != ():
        return _with_positions(Selection(x, list(items), 0))  # Needs no ranks, so it never waits for one.
    basic: list[Any] = []
    indices = []
    places: list[int] = []  # Of the indexed axes, in `basic`.
    for item in items:
        if type(item) in BASIC_TYPES:
            basic.append(item)
            continue
        is_mask = item.dtype == dtypes.BOOL
        # A lone boolean masks a new axis.
        stand_ins = [None] if is_mask and not item.ndim else [_ALL] * (item.ndim if is_mask else 1)
        indices.append(item.reshape(1) if stand_ins == [None] else item)
        places += range(len(basic), len(basic) + len(stand_ins))
        basic += stand_ins
    part = x.rearranged(Index(basic))
    widths = [spanned_by_ellipsis(basic, x.shape) if item is ... else int(type(item) is not int) for item in basic]
    axes = [sum(widths[:place]) for place in places]
    # Integers count as arrays here. If anything else stands between arrays, the axes that they select come first.
    advanced = [place for place, item in enumerate(basic) if type(item) is int or place in places]
    if advanced[-1] - advanced[0] < len(advanced):
        return _with_positions(Selection(part, indices, axes[0]))
    rest = [axis for axis in range(part.ndim) if axis not in axes]
    return _with_positions(Selection(part.rearranged(Permute((*axes, *rest))), indices, 0))


def known_shape_of(value: Any) -> Shape | None:
    """For an operand, a NumPy value or a Python number."""
    return value.known_shape if isinstance(value, Indexable) else getattr(value, "shape", ())


def holds_operands(value: Any) -> bool:
    """Whether `value` is a list or tuple with a tensor in it, at any depth."""
    if not isinstance(value, list | tuple):
        return False
    kinds = set(map(type, value))
    if any(issubclass(kind, Indexable) for kind in kinds):
        return True
    return any(issubclass(kind, list | tuple) for kind in kinds) and any(map(holds_operands, value))


def _item(item: Any) -> Any:
    if type(item) in BASIC_TYPES:
        return item
    if holds_operands(item):
        return _stacked(item)
    if not isinstance(item, Indexable):
        if hasattr(item, "__index__") and not isinstance(item, bool | np.bool_ | np.ndarray):
            return operator.index(item)
        try:
            array = host_array(item)
        except InvalidArgumentError:
            raise _not_an_index(item) from None
        item = array if array.size or isinstance(item, np.ndarray) else array.astype(dtypes.INT64)
    if item.dtype.kind not in "biu":
        raise _not_an_index(item)
    return item


def _stacked(items: Sequence[Any]) -> Any:
    """A list that holds tensors, as one index array on their worker."""
    parts = [np.int64(part) if type(part) is int else part for part in map(_item, items)]
    if not BASIC_TYPES.isdisjoint(map(type, parts)):
        raise _not_an_index(items)
    dtype = dtypes.BOOL if all(part.dtype == dtypes.BOOL for part in parts) else dtypes.INT64
    return next(part for part in parts if isinstance(part, Indexable))._stack(parts, dtype)  # noqa: SLF001


def _not_an_index(item: Any) -> OutOfRangeError:
    return OutOfRangeError(
        f"An index is made of integers, slices, None, ..., and arrays of integers or booleans, not {item!r:.80}."
    )


def _with_positions(selection: Selection) -> Selection:
    """Checks the arrays that are on the host, and turns host masks into positions, so that the result has a shape."""
    part, given, first = selection
    if np.ndarray not in map(type, given) or (shape := part.known_shape) is None:
        return selection
    indices: list[IndexArray] = []
    axis = first
    for index in given:
        is_mask = index.dtype == dtypes.BOOL
        sizes = shape[axis : axis + (index.ndim if is_mask else 1)]
        if isinstance(index, np.ndarray):
            _check(index, sizes, shape)
        indices += np.nonzero(index) if is_mask and isinstance(index, np.ndarray) else [index]
        axis += len(sizes)
    return Selection(part, indices, first)


def _check(index: HostArray, sizes: Shape, shape: Shape) -> None:
    if len(sizes) < (index.ndim if index.dtype == dtypes.BOOL else 1):
        raise OutOfRangeError(f"Too many indices for a tensor of shape {shape}.")
    if index.dtype == dtypes.BOOL:
        if any(size not in (0, wanted) for size, wanted in zip(index.shape, sizes, strict=True)):
            raise OutOfRangeError(f"A mask of shape {index.shape} does not match axes of sizes {sizes}.")
        return
    for extreme in (int(index.min()), int(index.max())) if index.size else ():
        if not -sizes[0] <= extreme < sizes[0]:
            raise OutOfRangeError(f"Index {extreme} is out of bounds for an axis of size {sizes[0]}.")
