"""Convolution and its gradients by cuDNN, or by what torch has on a CPU. Images are NCHW to it, and filters OIHW."""

from typing import Any

import torch

from teletensor.common.ops.families.convolution import Plan
from teletensor.common.specs import Shape
from teletensor.server.devices.pytorch.arrays import TorchArray


def forward(plan: Plan, x: TorchArray, weights: TorchArray) -> TorchArray:
    margins, options = _geometry(plan)
    images = _padded(_to_nchw(plan, x), margins)
    return x.like(_from_nchw(plan, torch.nn.functional.conv2d(images, _to_oihw(weights), **options)))


def by_input(plan: Plan, weights: TorchArray, dy: TorchArray) -> TorchArray:
    (left, right, top, bottom), options = _geometry(plan)
    height, width = plan.rows.size, plan.columns.size
    padded = plan.batch, plan.channels, top + height + bottom, left + width + right
    dx = torch.nn.grad.conv2d_input(padded, _to_oihw(weights), _to_nchw(plan, dy), **options)
    return dy.like(_from_nchw(plan, dx[:, :, top : top + height, left : left + width]))


def by_filter(plan: Plan, x: TorchArray, dy: TorchArray) -> TorchArray:
    margins, options = _geometry(plan)
    shape = plan.filters, plan.channels // plan.groups, plan.rows.taps, plan.columns.taps
    gradient = torch.nn.grad.conv2d_weight(_padded(_to_nchw(plan, x), margins), shape, _to_nchw(plan, dy), **options)
    return x.like(gradient.permute(2, 3, 1, 0))


def _geometry(plan: Plan) -> tuple[Shape, dict[str, Any]]:
    """Torch pads both ends alike. So this gives the margins that are left to add, the last axis first, and options."""
    margins: Shape = ()
    strides, paddings, dilations = [], [], []
    for along in plan.rows, plan.columns:
        before = -along.start
        after = max(along.extent - before - along.size, 0)
        both = min(before, after)
        margins = (before - both, after - both, *margins)
        paddings.append(both)
        # A step that is never taken can be any number.
        strides.append(min(along.stride, before + along.size + after))
        dilations.append(along.dilation if along.taps > 1 else 1)
    return margins, {"stride": strides, "padding": paddings, "dilation": dilations, "groups": plan.groups}


def _padded(images: torch.Tensor, margins: Shape) -> torch.Tensor:
    return torch.nn.functional.pad(images, margins) if any(margins) else images


def _to_oihw(weights: TorchArray) -> torch.Tensor:
    return weights.tensor.permute(3, 2, 0, 1).contiguous()


def _to_nchw(plan: Plan, x: TorchArray) -> torch.Tensor:
    return x.tensor if plan.data_format == "NCHW" else x.tensor.permute(0, 3, 1, 2)


def _from_nchw(plan: Plan, images: torch.Tensor) -> torch.Tensor:
    return images if plan.data_format == "NCHW" else images.permute(0, 2, 3, 1)
