"""Views, and copies that only move elements."""

from collections.abc import Sequence
from typing import Any

import torch

from teletensor.common.layout import Layout
from teletensor.common.ops.registry import Namespace
from teletensor.common.specs import Shape
from teletensor.server.devices.pytorch.arrays import TorchArray


def reshape(xp: Namespace, x: TorchArray, shape: Any, copy: bool | None = None) -> TorchArray:
    return x.like(x.tensor.view(shape) if copy is False else x.tensor.reshape(shape))


def expand_dims(xp: Namespace, x: TorchArray, axis: int) -> TorchArray:
    return x.like(x.tensor.unsqueeze(axis))


def permute_dims(xp: Namespace, x: TorchArray, axes: Sequence[int]) -> TorchArray:
    return x.like(x.tensor.permute(tuple(map(int, axes))))


def moveaxis(xp: Namespace, x: TorchArray, source: Any, destination: Any) -> TorchArray:
    return x.like(x.tensor.movedim(source, destination))


def broadcast_to(xp: Namespace, x: TorchArray, shape: Shape) -> TorchArray:
    return x.like(x.tensor.expand(shape))


def broadcast_arrays(xp: Namespace, *arrays: TorchArray) -> list[TorchArray]:
    return list(map(TorchArray.like, arrays, torch.broadcast_tensors(*(x.tensor for x in arrays))))


def unstack(xp: Namespace, x: TorchArray, axis: int) -> list[TorchArray]:
    return list(map(x.like, x.tensor.unbind(axis)))


def concat(xp: Namespace, arrays: Sequence[TorchArray], axis: int = 0) -> TorchArray:
    return arrays[0].like(torch.cat([x.tensor for x in arrays], axis))


def stack(xp: Namespace, arrays: Sequence[TorchArray], axis: int = 0) -> TorchArray:
    return arrays[0].like(torch.stack([x.tensor for x in arrays], axis))


def tile(xp: Namespace, x: TorchArray, counts: Shape) -> TorchArray:
    tensor = x.tensor
    for axis, count in enumerate(counts):  # Torch's `tile` doubles the rank, and CUDA takes at most 25 axes.
        if count != 1:
            copies = tensor.unsqueeze(axis).expand(*tensor.shape[:axis], count, *tensor.shape[axis:])
            tensor = copies.flatten(axis, axis + 1)
    return x.like(tensor)


def repeat(xp: Namespace, x: TorchArray, repeats: TorchArray, axis: int) -> TorchArray:
    """The caller has checked that no count is negative."""
    counts = int(repeats) if repeats.size == 1 else repeats.tensor
    return x.like(x.tensor.repeat_interleave(counts, axis))


def roll(xp: Namespace, x: TorchArray, shift: int, axis: int) -> TorchArray:
    return x.like(x.tensor.roll(shift, axis))


def flip(xp: Namespace, x: TorchArray, axis: int | Sequence[int]) -> TorchArray:
    """A copy, since torch has no negative strides."""
    return x.like(x.tensor.flip(axis))


def element(xp: Namespace, x: TorchArray, position: int) -> TorchArray:
    return x.like(strided(xp, x, Layout((), (), position)).tensor.clone())


def strided(xp: Namespace, x: TorchArray, layout: Layout) -> TorchArray:
    """The elements at a layout within `x`. The result is a view if `x` is row-major and no stride is negative."""
    tensor = x.tensor
    stored = layout if tensor.is_contiguous() else layout.within(Layout(x.shape, tensor.stride(), 0))
    if stored is not None:
        (shape, strides, offset), backward = forwards(stored)
        view = tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
        return x.like(view.flip(backward) if backward else view)
    if layout.size * 8 > x.size:
        return strided(xp, x.like(tensor.contiguous()), layout)
    positions = torch.full((), layout.offset, device=xp.device)
    for size, stride in zip(layout.shape, layout.strides, strict=True):
        positions = positions[..., None] + torch.arange(size, device=xp.device) * stride
    return x.like(tensor.take(positions))


def forwards(layout: Layout) -> tuple[Layout, list[int]]:
    """The same elements with no negative stride, and the axes that were reversed for that."""
    if min(layout.strides, default=0) >= 0:
        return layout, []
    backward = [axis for axis, stride in enumerate(layout.strides) if stride < 0]
    return Layout(layout.shape, tuple(map(abs, layout.strides)), layout.bounds[0]), backward
