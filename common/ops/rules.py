"""Shape rules and checks that several op families share.

The rules of lean ops run on every call, on the client and on the worker. So they read `.shape` once, try the common
cases first, and use `if ...: raise` in place of `require`, whose message is formatted even when the check passes.
"""

import functools

from teletensor.common.dtypes import HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidAxisError
from teletensor.common.ops.registry import Operand
from teletensor.common.specs import Shape

_RANKS = {0: "be a scalar", 1: "be a vector", 2: "be a matrix"}


def require(condition: object, message: str) -> None:
    """The message is a lower-case clause, because the caller puts the op's name in front."""
    if not condition:
        raise InvalidArgumentError(message)


def unchanged(x: Operand, *_: object) -> Shape:
    return x.shape


def scalar(*_: object) -> Shape:
    return ()


def data_dependent(*_: object) -> None:
    return None


def no_outputs(*_: object) -> list[Shape]:
    return []


def same(first: Operand, *others: Operand) -> Shape:
    shape = first.shape
    for other in others:
        if other.shape != shape:
            raise InvalidArgumentError(f"shapes {shape} and {other.shape} must be equal")
    return shape


def broadcast(*operands: Operand) -> Shape:
    result: Shape = ()
    for operand in operands:
        shape = operand.shape
        if not result:
            result = shape
        elif shape and shape != result:
            result = _broadcast_pair(result, shape) or broadcast_shapes(*[each.shape for each in operands])
    return result


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: Shape = ()
    for shape in shapes:
        joint = _broadcast_pair(result, shape)
        if joint is None:
            raise InvalidArgumentError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result = joint
    return result


def _broadcast_pair(longer: Shape, shorter: Shape) -> Shape | None:
    """Takes the shapes in either order. Returns None if they do not broadcast."""
    extra = len(longer) - len(shorter)
    if extra < 0:
        longer, shorter, extra = shorter, longer, -extra
    if longer[extra:] == shorter:
        return longer
    sizes = list(longer)
    for axis, size in enumerate(shorter, extra):
        if sizes[axis] == 1:
            sizes[axis] = size
        elif size not in (1, sizes[axis]):
            return None
    return tuple(sizes)


def reduced(name: str, shape: Shape, axes: tuple[int, ...], keep_dims: bool) -> Shape:
    """The shape after a reduction over `axes`, which the input `name` gave."""
    descending, kept = _distinct_axes(name, axes, len(shape)), (1,) if keep_dims else ()
    if len(axes) == len(shape):
        return kept * len(axes)
    for axis in descending:
        shape = shape[:axis] + kept + shape[axis + 1 :]
    return shape


@functools.lru_cache(maxsize=1024)
def _distinct_axes(name: str, axes: tuple[int, ...], rank: int) -> list[int]:
    distinct = {axis_index(axis, rank) for axis in axes}
    require(len(distinct) == len(axes), f"{name} {axes} name an axis twice")
    return sorted(distinct, reverse=True)


def require_rank(name: str, operand: Operand | HostArray, rank: int) -> None:
    if len(operand.shape) != rank:
        raise InvalidArgumentError(
            f"{name} must {_RANKS.get(rank, f'have rank {rank}')}, but has shape {operand.shape}"
        )


def require_min_rank(name: str, operand: Operand, rank: int) -> None:
    if len(operand.shape) < rank:
        raise InvalidArgumentError(f"{name} must have rank {rank} or more, but has shape {operand.shape}")


def square(x: Operand) -> Shape:
    """The shape of a batch of square matrices."""
    require(x.ndim >= 2 and x.shape[-2] == x.shape[-1], f"shape {x.shape} does not end in a square matrix")
    return x.shape


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def axis_index(axis: int, rank: int) -> int:
    """Checks an axis, and counts a negative one from the end."""
    if not -rank <= axis < rank:
        raise InvalidAxisError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def int_scalar(name: str, value: HostArray) -> int:
    if value.ndim:
        require_rank(name, value, 0)
    return int(value)


def int_vector(name: str, value: HostArray) -> tuple[int, ...]:
    if value.ndim != 1:
        require_rank(name, value, 1)
    return tuple(value.tolist())


def shape_vector(name: str, value: HostArray) -> Shape:
    shape = int_vector(name, value)
    for size in shape:
        if size < 0:
            raise InvalidArgumentError(f"{name} {shape} has a negative size")
    return shape
