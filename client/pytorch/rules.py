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


def result_of(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Layout | None:
    if schema.sources != [None] or schema.written or schema.is_random or torch.get_default_dtype() is not torch.float32:
        return None
    if schema.name == "aten::cat":
        return _joined(*args)
    return _pointwise(schema, args, kwargs) if torch.Tag.pointwise in schema.overload.tags else None


def like(tensor: torch.Tensor) -> Layout:
    """Dense, with the tensor's order of dimensions."""
    if tensor.is_contiguous():
        return Layout.row_major(tensor.dtype, tensor.shape)
    layout: Layout = layouts_of(torch.empty_like(tensor, device="meta"))
    return layout


def _pointwise(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Layout | None:
    if not isinstance(first := args[0], torch.Tensor) or any(type(value) is list for value in args):
        return None
    tensors = tensors_in([*args, *kwargs.values()])
    try:
        shape = functools.reduce(torch._C._infer_size, [tensor.shape for tensor in tensors])
        # The CPU's kernel on single elements gives the dtype, and refuses the ones that do not mix.
        dtype = schema.overload(*map(_element, args), **{name: _element(it) for name, it in kwargs.items()}).dtype
    except Exception:
        return None
    memory_format = kwargs.get("memory_format")
    if memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        return None
    if memory_format is torch.contiguous_format or all(tensor.is_contiguous() for tensor in tensors):
        return Layout.row_major(dtype, shape)
    return like(first)._replace(dtype=dtype) if first.shape == shape and all(first.stride()) else None


def _element(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.ones((1,) * min(value.ndim, 1), dtype=value.dtype, device="cpu")


def _joined(tensors: Sequence[torch.Tensor], axis: int = 0) -> Layout | None:
    first = tensors[0]
    if not (-first.ndim <= axis < first.ndim and any(tensor.is_contiguous() for tensor in tensors)):
        return None
    axis %= first.ndim
    if len({(it.dtype, it.ndim, it.shape[:axis], it.shape[axis + 1 :]) for it in tensors}) > 1:
        return None
    size = sum(tensor.shape[axis] for tensor in tensors)
    return Layout.row_major(first.dtype, (*first.shape[:axis], size, *first.shape[axis + 1 :]))
