"""Convolution and its gradients through torch (cuDNN on a GPU), which takes NCHW images and OIHW filters."""

from typing import Any

import torch

from teletensor.common.ops.families.convolution import Geometry
from teletensor.common.specs import Shape
from teletensor.server.devices.pytorch.arrays import TorchArray

# cuDNN runs these on tensor cores if they stay in 16 bits, and accumulates in float32. Most CPUs would be far slower.
OP_TYPES = frozenset({"Conv2D", "Conv2DBackpropFilter", "Conv2DBackpropInput"})


def forward(geometry: Geometry, x: TorchArray, weights: TorchArray) -> TorchArray:
    margins, options = _margins_and_options(geometry)
    images = _padded(_to_nchw(geometry, x), margins)
    return x.like(_from_nchw(geometry, torch.nn.functional.conv2d(images, _to_oihw(weights), **options)))


def by_input(geometry: Geometry, weights: TorchArray, dy: TorchArray) -> TorchArray:
    (left, right, top, bottom), options = _margins_and_options(geometry)
    height, width = geometry.rows.size, geometry.columns.size
    padded = geometry.batch, geometry.channels, top + height + bottom, left + width + right
    dx = torch.nn.grad.conv2d_input(padded, _to_oihw(weights), _to_nchw(geometry, dy), **options)
    return dy.like(_from_nchw(geometry, dx[:, :, top : top + height, left : left + width]))


def by_filter(geometry: Geometry, x: TorchArray, dy: TorchArray) -> TorchArray:
    margins, options = _margins_and_options(geometry)
    shape = geometry.filters, geometry.channels // geometry.groups, geometry.rows.taps, geometry.columns.taps
    gradient = torch.nn.grad.conv2d_weight(
        _padded(_to_nchw(geometry, x), margins), shape, _to_nchw(geometry, dy), **options
    )
    return x.like(gradient.permute(2, 3, 1, 0))


def _margins_and_options(geometry: Geometry) -> tuple[Shape, dict[str, Any]]:
    """Torch pads both ends equally. Returns the padding left to add by hand, last axis first, and torch's options."""
    margins: Shape = ()
    strides, paddings, dilations = [], [], []
    for along in geometry.rows, geometry.columns:
        before = -along.start
        after = max(along.extent - before - along.size, 0)
        both = min(before, after)
        margins = (before - both, after - both, *margins)
        paddings.append(both)
        # A stride or dilation that is never applied can be huge, so limit it.
        strides.append(min(along.stride, before + along.size + after))
        dilations.append(along.dilation if along.taps > 1 else 1)
    return margins, {"stride": strides, "padding": paddings, "dilation": dilations, "groups": geometry.groups}


def _padded(images: torch.Tensor, margins: Shape) -> torch.Tensor:
    return torch.nn.functional.pad(images, margins) if any(margins) else images


def _to_oihw(weights: TorchArray) -> torch.Tensor:
    return weights.tensor.permute(3, 2, 0, 1).contiguous()


def _to_nchw(geometry: Geometry, x: TorchArray) -> torch.Tensor:
    return x.tensor if geometry.data_format == "NCHW" else x.tensor.permute(0, 3, 1, 2)


def _from_nchw(geometry: Geometry, images: torch.Tensor) -> torch.Tensor:
    return images if geometry.data_format == "NCHW" else images.permute(0, 2, 3, 1)
