"""Results of the commonest operators, for their plain cases. A rule gives None for any other.

The meta device takes ten times as long, and a growing cache of keys and values makes new shapes for every token.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from teletensor.client.pytorch.plans import layouts_of
from teletensor.common.pytorch.schemas import Schema, tensors_in
from teletensor.common.pytorch.values import Layout

# The meta device has none of these.
_LIKE_THE_FIRST = frozenset(
    f"aten::{name}" for name in ("_dirichlet_grad", "_sample_dirichlet", "_standard_gamma_grad", "binomial")
)
_UNTAGGED_POINTWISE = frozenset({"aten::floor_divide", "aten::floor_divide.Scalar", "aten::masked_fill.Tensor"})
_MAX_MINIATURE_RANK = 12  # Each dimension doubles a miniature's size.


def result_of(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Layout | None:
    if schema.name in _LIKE_THE_FIRST and len({it.shape for it in tensors_in(args) if it.ndim}) <= 1:
        return like(args[0])
    if schema.sources != [None] or schema.written or schema.is_random or torch.get_default_dtype() is not torch.float32:
        return None
    if schema.name == "aten::cat":
        return _joined(*args)
    is_pointwise = torch.Tag.pointwise in schema.overload.tags or schema.name in _UNTAGGED_POINTWISE
    return _pointwise(schema, args, kwargs) if is_pointwise else None


def attention_results(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Layout, ...] | None:
    query, key, value = args[:3]
    heads = slice(-3) if kwargs.get("enable_gqa") else slice(-2)
    mask = schema.argument(3, args, kwargs)
    if not (
        query.ndim == key.ndim == value.ndim >= 2
        and query.dtype == key.dtype == value.dtype
        and (query.shape[heads], query.shape[-1], key.shape[:-1]) == (key.shape[heads], key.shape[-1], value.shape[:-1])
        and (mask is None or _fits(mask.shape, (*query.shape[:-1], key.shape[-2])))
    ):
        return None
    has_dense_rows = all(tensor.stride(-1) == 1 for tensor in (query, key, value))
    if query.ndim == 4 and query.shape[-1] == value.shape[-1] and has_dense_rows:  # Fused kernels follow the query.
        return (like(query),)
    return (Layout.row_major(query.dtype, (*query.shape[:-1], value.shape[-1])),)


def recurrent_results(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Layout, ...] | None:
    named = dict(zip(schema.positions, args, strict=True))
    given, states = args[0], tensors_in(named["hx"])
    width = states[0].shape[-1] * (1 + named["bidirectional"])
    output = torch.empty((*given.shape[:-1], width), dtype=given.dtype, device="meta")
    if named.get("batch_first"):
        output = output.transpose(0, 1).contiguous().transpose(0, 1)
    return layouts_of(output), *(Layout.row_major(given.dtype, state.shape) for state in states)


def like(tensor: torch.Tensor) -> Layout:
    """Dense, with the tensor's order of dimensions."""
    if tensor.is_contiguous():
        return Layout.row_major(tensor.dtype, tensor.shape)
    layout: Layout = layouts_of(torch.empty_like(tensor, device="meta"))
    return layout


def _pointwise(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Layout | None:
    """The CPU's kernel on miniatures gives the dtype and the order of dimensions, and refuses dtypes that do not mix.

    No one rule gives the order: most kernels weigh all their arguments' orders, and `masked_fill` ignores them.
    """
    if any(type(value) is list for value in args):
        return None
    try:
        shape = functools.reduce(torch._C._infer_size, [it.shape for it in tensors_in([*args, *kwargs.values()])])
        if len(shape) > _MAX_MINIATURE_RANK:
            return None
        result = schema.overload(*map(_miniature, args), **{name: _miniature(it) for name, it in kwargs.items()})
    except Exception:
        return None
    return Layout(result.dtype, tuple(shape), _strides_in_order_of(result, shape))


def _miniature(value: Any) -> Any:
    """For a tensor, ones on the CPU in the same order of dimensions, with no size above 2."""
    if not isinstance(value, torch.Tensor):
        return value
    shape = [2 if size > 2 else size for size in value.shape]
    ones = torch.ones(shape, dtype=value.dtype, device="cpu")
    return ones if value.is_contiguous() else ones.as_strided(shape, _strides_in_order_of(value, shape))


def _strides_in_order_of(tensor: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps for `shape`. A dimension that the tensor broadcasts keeps its stride of 0."""
    strides, step = [0] * len(shape), 1
    for stride, size, axis in sorted(zip(tensor.stride(), shape, range(len(shape)), strict=True)):
        if stride:
            strides[axis], step = step, step * (size or 1)
    return tuple(strides)


def _joined(tensors: Sequence[torch.Tensor], axis: int = 0) -> Layout | None:
    first = tensors[0]
    if not (-first.ndim <= axis < first.ndim and any(tensor.is_contiguous() for tensor in tensors)):
        return None
    axis %= first.ndim
    if len({(it.dtype, it.ndim, it.shape[:axis], it.shape[axis + 1 :]) for it in tensors}) > 1:
        return None
    size = sum(tensor.shape[axis] for tensor in tensors)
    return Layout.row_major(first.dtype, (*first.shape[:axis], size, *first.shape[axis + 1 :]))


def _fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))
