"""Depthwise convolution and its gradients. It is a grouped convolution with one group per channel."""

from typing import Any

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.families import convolution
from teletensor.common.ops.gradients import Partials
from teletensor.common.ops.registry import OPS, Array, Kernel, Namespace, Operand, ShapeRule
from teletensor.common.specs import Shape

_FORWARD = "DepthwiseConv2dNative"
_ATTRS = {name: attr for name, attr in OPS["Conv2D"].attrs.items() if name != "use_cudnn_on_gpu"}


def _grouped(filter_shape: Shape) -> Shape:
    height, width, channels, multiplier = filter_shape
    return height, width, 1, channels * multiplier


def _checked_filter_shape(input_shape: Shape, filter_shape: Shape, data_format: str) -> Shape:
    rules.require(len(input_shape) == len(filter_shape) == 4, f"{input_shape} and {filter_shape} must have rank 4")
    channels = input_shape[data_format.index("C")]
    rules.require(channels == filter_shape[2], f"the input has {channels} channels, but the filter {filter_shape[2]}")
    return _grouped(filter_shape)


@convolution.with_window
def _shape(x: Operand, weights: Operand, **window: Any) -> Any:
    grouped = _checked_filter_shape(x.shape, weights.shape, window["data_format"])
    return OPS["Conv2D"].shape(x, Operand(weights.dtype, grouped), **window)


@convolution.with_window
def _by_input_shape(sizes: HostArray, weights: Operand, dy: Operand, **window: Any) -> Any:
    grouped = _checked_filter_shape(rules.shape_vector("input_sizes", sizes), weights.shape, window["data_format"])
    return OPS["Conv2DBackpropInput"].shape(sizes, Operand(weights.dtype, grouped), dy, **window)


@convolution.with_window
def _by_filter_shape(x: Operand, sizes: HostArray, dy: Operand, **window: Any) -> Shape:
    shape = rules.shape_vector("filter_sizes", sizes)
    OPS["Conv2DBackpropFilter"].shape(
        x, np.array(_checked_filter_shape(x.shape, shape, window["data_format"])), dy, **window
    )
    return shape


@convolution.with_window
def depthwise(xp: Namespace, x: Array, weights: Array, **window: Any) -> Array:
    """Convolves each channel on its own, with a `[height, width, channels, multiplier]` filter. The attrs are those
    of `Conv2D`."""
    return convolution.conv2d(xp, x, xp.reshape(weights, _grouped(weights.shape)), **window)


@convolution.with_window
def backprop_input(xp: Namespace, sizes: HostArray, weights: Array, dy: Array, **window: Any) -> Array:
    """The gradient of `DepthwiseConv2dNative` with respect to its input, whose shape is `input_sizes`."""
    return convolution.conv2d_backprop_input(xp, sizes, xp.reshape(weights, _grouped(weights.shape)), dy, **window)


@convolution.with_window
def backprop_filter(xp: Namespace, x: Array, sizes: HostArray, dy: Array, **window: Any) -> Array:
    """The gradient of `DepthwiseConv2dNative` with respect to its filter, whose shape is `filter_sizes`."""
    shape = tuple(sizes.tolist())
    return xp.reshape(convolution.conv2d_backprop_filter(xp, x, np.array(_grouped(shape)), dy, **window), shape)


def _add(suffix: str, inputs: str, shape: ShapeRule, kernel: Kernel, grad: Partials) -> None:
    declared = {**_ATTRS, "T": attrs.dtype(dtypes.FLOATS)}
    convolution.FAMILY.op(_FORWARD + suffix, f"{inputs} -> output: T", attrs=declared, shape=shape, grad=grad)(kernel)


_OF_FORWARD, _OF_BACKPROP_INPUT, _OF_BACKPROP_FILTER = convolution.gradients_of(_FORWARD)
_add("", "input: T, filter: T", _shape, depthwise, _OF_FORWARD)
_add(
    "BackpropInput",
    "const input_sizes: int32, filter: T, out_backprop: T",
    _by_input_shape,
    backprop_input,
    _OF_BACKPROP_INPUT,
)
_add(
    "BackpropFilter",
    "input: T, const filter_sizes: int32, out_backprop: T",
    _by_filter_shape,
    backprop_filter,
    _OF_BACKPROP_FILTER,
)
