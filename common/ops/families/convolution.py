"""Two-dimensional convolution and its gradients.

Each op is a matrix product with the input's patches, one patch per row (im2col). All patches together would take the
input's size times the filter's area, so kernels build them one block at a time. Kernels work channels-last, and see
NCHW through a transposed view.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import HostArray
from teletensor.common.layout import Layout
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.gradients import Partials
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.ops.sweeps import RANK, Sweep, pads_per_axis, require_per_axis, spatial_axes, sweep
from teletensor.common.specs import Shape

FAMILY = Family("Convolution", widen=True)

# Few enough elements to stay in cache between the copy and the product, and enough to hide Python's overhead.
_BLOCK_ELEMENTS = 2**19
# Copies and sums have an overhead for each run of adjacent elements. With fewer channels than this, the data is laid
# out so that runs go along the width instead.
_SHORT_RUN = 16
_PADDING = 64

_WINDOW = {
    "strides": attrs.integers(),
    "use_cudnn_on_gpu": attrs.flag(True),
    "padding": attrs.string(allowed=("SAME", "VALID", "EXPLICIT")),
    "explicit_paddings": attrs.integers(()),
    "data_format": attrs.string("NHWC", ("NHWC", "NCHW")),
    "dilations": attrs.integers((1, 1, 1, 1)),
}
with_window = attrs.as_keywords("strides", "padding", "explicit_paddings", "data_format", "dilations")
_FLOAT_OR_INT32 = attrs.dtype((*dtypes.FLOATS, dtypes.INT32))


class _Block(NamedTuple):
    """A range of windows in a range of images. `outputs` indexes their results."""

    images: slice
    rows: Sweep
    columns: Sweep
    outputs: tuple[slice, ...]

    @property
    def is_compact(self) -> bool:
        """Whether the padded part of the input that the block spans is no larger than the block's patches."""
        return all(along.extent <= along.windows * along.taps for along in (self.rows, self.columns))

    def patches_shape(self, channels: int) -> Shape:
        batch = self.images.stop - self.images.start
        return batch, self.rows.windows, self.columns.windows, self.rows.taps, self.columns.taps, channels

    def overlaps(self, xp: Namespace, patches: Array, x: Array) -> Iterator[tuple[Array, Array]]:
        """Pairs of views, into the patches and into the input, that stand for the same elements."""
        # A run keeps either the axis of windows or that of taps. In both cases, rows must come before columns.
        patches = xp.permute_dims(patches, (0, 1, 3, 2, 4, 5))
        for row, column in itertools.product(self.rows.runs(), self.columns.runs()):
            in_patches = patches[:, row.windows, row.taps, column.windows, column.taps, :]
            yield in_patches, x[self.images, row.inputs, column.inputs, :]


class Geometry(NamedTuple):
    """A convolution's checked geometry."""

    batch: int
    rows: Sweep
    columns: Sweep
    channels: int
    filters: int
    groups: int
    data_format: str

    @property
    def output_shape(self) -> Shape:
        return _reorder((self.batch, self.rows.windows, self.columns.windows, self.filters), "NHWC", self.data_format)

    @property
    def is_depthwise(self) -> bool:
        """Whether each channel has exactly one filter of its own, so that the matrices would be single columns."""
        return self.groups == self.channels == self.filters > 1

    @property
    def suits_library(self) -> bool:
        """Whether a library such as cuDNN can run it. They refuse empty tensors, and may allocate all the padding."""
        fits = all(max(along.extent, -along.start) <= 2 * along.size + _PADDING for along in (self.rows, self.columns))
        return fits and 0 not in (*self.output_shape, self.rows.size, self.columns.size, self.channels)

    def blocks(self) -> Iterator[_Block]:
        """Yields blocks that cover the output. There are none if the output or the input is empty."""
        if 0 in (*self.output_shape, self.rows.size, self.columns.size, self.channels):
            return
        patch = self.rows.taps * self.columns.taps * self.channels
        # Every block reads the whole filter, so a block should be at least as large as the filter.
        windows = max(_BLOCK_ELEMENTS // max(patch, self.filters), self.filters // self.groups, 1)
        lines = max(windows // self.columns.windows, 1)
        batch = max(lines // self.rows.windows, 1)
        for first in range(0, self.batch, batch):
            images = slice(first, min(first + batch, self.batch))
            for ys, rows in self.rows.split(lines):
                for xs, columns in self.columns.split(windows):
                    yield _Block(images, rows, columns, (images, ys, xs, slice(None)))

    def require_output(self, out_backprop: Operand) -> None:
        rules.require(
            out_backprop.shape == self.output_shape,
            f"out_backprop must have the convolution's shape {self.output_shape}, but has {out_backprop.shape}",
        )


def _geometry(
    input_shape: Shape,
    filter_shape: Shape,
    strides: Shape,
    padding: str,
    explicit_paddings: Shape,
    data_format: str,
    dilations: Shape,
) -> Geometry:
    for name, shape in ("input", input_shape), ("filter", filter_shape):
        rules.require(len(shape) == RANK, f"the {name} must have rank {RANK}, but has shape {shape}")
    for name, steps in ("strides", strides), ("dilations", dilations):
        require_per_axis(name, steps)
        rules.require(_reorder(steps, data_format, "NC") == (1, 1), f"{name} must be 1 for batch and channels")
    batch, channels = _reorder(input_shape, data_format, "NC")
    height, width, depth, filters = filter_shape
    rules.require(height and width and depth, f"only the last axis of the filter may be empty, not {filter_shape}")
    rules.require(channels % depth == 0, f"the input's {channels} channels are no multiple of the filter's {depth}")
    groups = max(channels // depth, 1)
    rules.require(filters % groups == 0, f"{filters} output channels do not divide into {groups} groups")
    pads = pads_per_axis(padding, explicit_paddings, data_format)
    rows, columns = (
        sweep(input_shape[axis], taps, strides[axis], pads[axis], dilations[axis])
        for axis, taps in zip(spatial_axes(data_format), (height, width), strict=True)
    )
    return Geometry(batch, rows, columns, channels, filters, groups, data_format)


def _reorder(values: Shape, layout: str, wanted: str) -> Shape:
    return tuple(values[layout.index(letter)] for letter in wanted)


def _takes_library(xp: Namespace, geometry: Geometry, x: Array) -> bool:
    if xp.convolutions and geometry.suits_library and x.dtype in dtypes.FLOATS:
        return True
    if x.dtype in dtypes.HALVES:
        raise NotImplementedError  # The op runs again in float32, since blocks would round their partial sums.
    return False


def _channels_last(xp: Namespace, x: Array, data_format: str) -> Array:
    """A view, so that writes to it reach `x`."""
    return x if data_format == "NHWC" else xp.permute_dims(x, (0, 2, 3, 1))


def _by_group(xp: Namespace, x: Array, groups: int) -> Array:
    """[..., channels] as a matrix per group: [groups, the leading axes, a group's channels]."""
    return xp.permute_dims(xp.reshape(x, (math.prod(x.shape[:-1]), groups, x.shape[-1] // groups)), (1, 0, 2))


def _merge_groups(xp: Namespace, x: Array, shape: Shape) -> Array:
    """Undoes `_by_group`."""
    return xp.reshape(xp.permute_dims(x, (1, 0, 2)), shape)


def _patches(xp: Namespace, x: Array, block: _Block, groups: int) -> Array:
    """[groups, windows, a group's share of one patch]."""
    shape = block.patches_shape(x.shape[-1])
    windows = math.prod(shape[:3])
    if not block.is_compact:
        patches = xp.zeros(shape, dtype=x.dtype)
        for in_patches, in_input in block.overlaps(xp, patches, x):
            in_patches[...] = in_input
    elif groups == 1 and block.columns.taps * x.shape[-1] < _SHORT_RUN:
        by_tap = xp.asarray(xp.permute_dims(_windows_of(xp, x, block), (3, 4, 5, 0, 1, 2)), order="C")
        return xp.reshape(by_tap, (1, -1, windows)).mT
    else:
        patches = xp.asarray(_windows_of(xp, x, block), order="C")
    return xp.reshape(_by_group(xp, patches, groups), (groups, windows, -1))


def _windows_of(xp: Namespace, x: Array, block: _Block) -> Array:
    """The patches as a view. Copying the view moves a whole row of taps at a time, which matters with few channels."""
    rows, columns, shape = block.rows, block.columns, block.patches_shape(x.shape[-1])
    (in_rows, ys), (in_columns, xs) = rows.covered(), columns.covered()
    region = x[block.images, ys, xs, :]
    if region.shape[1:3] != (rows.extent, columns.extent):
        inside, region = region, xp.zeros((shape[0], rows.extent, columns.extent, shape[-1]), dtype=x.dtype)
        region[:, in_rows, in_columns, :] = inside
    pixel, line = shape[-1], columns.extent * shape[-1]
    steps = rows.stride * line, columns.stride * pixel, rows.dilation * line, columns.dilation * pixel
    # Along an axis of one element, attrs can make the step too large for an integer.
    strides = tuple(step * (size > 1) for step, size in zip((rows.extent * line, *steps, 1), shape, strict=True))
    return xp.strided(xp.asarray(region, order="C"), Layout(shape, strides, 0))


def _lines_of(xp: Namespace, x: Array, block: _Block) -> Array:
    """The patches as a view: [images, rows, row taps, column taps, columns, channels].

    Where columns are adjacent, they are folded into the channels, which gives sums longer runs.
    """
    lines = xp.permute_dims(_windows_of(xp, x, block), (0, 1, 3, 4, 2, 5))
    return xp.reshape(lines, (*lines.shape[:4], 1, -1)) if block.columns.stride == 1 else lines


@with_window
def _conv_shape(x: Operand, weights: Operand, **window: Any) -> Shape:
    return _geometry(x.shape, weights.shape, **window).output_shape


def gradients_of(forward: str) -> tuple[Partials, Partials, Partials]:
    """The gradients of a convolution op, of its BackpropInput op, and of its BackpropFilter op.

    The three ops are the derivatives of one trilinear form, so the gradients of each are the other two.
    """

    def by_input(xp: Namespace, g: Array, input_shape: Shape, filter: Array, all_attrs: Attrs) -> Array:
        return xp.op(f"{forward}BackpropInput", np.array(input_shape, np.int32), filter, g, **all_attrs)

    def by_filter(xp: Namespace, g: Array, input: Array, filter_shape: Shape, all_attrs: Attrs) -> Array:
        return xp.op(f"{forward}BackpropFilter", input, np.array(filter_shape, np.int32), g, **all_attrs)

    of_backprop_input: Partials = {
        "filter": lambda xp, g, filter_shape, out_backprop, all_attrs: by_filter(
            xp, out_backprop, g, filter_shape, all_attrs
        ),
        "out_backprop": lambda xp, g, filter, all_attrs: xp.op(forward, g, filter, **all_attrs),
    }
    of_backprop_filter: Partials = {
        "input": lambda xp, g, input_shape, out_backprop, all_attrs: by_input(
            xp, out_backprop, input_shape, g, all_attrs
        ),
        "out_backprop": lambda xp, g, input, all_attrs: xp.op(forward, input, g, **all_attrs),
    }
    return {"input": by_input, "filter": by_filter}, of_backprop_input, of_backprop_filter


_OF_FORWARD, _OF_BACKPROP_INPUT, _OF_BACKPROP_FILTER = gradients_of("Conv2D")


@FAMILY.op(
    "Conv2D",
    "input: T, filter: T -> output: T",
    attrs={"T": _FLOAT_OR_INT32, **_WINDOW},
    shape=_conv_shape,
    grad=_OF_FORWARD,
)
@with_window
def conv2d(xp: Namespace, x: Array, weights: Array, **window: Any) -> Array:
    """Cross-correlates images with a `[height, width, in, out]` filter, in groups if they have a multiple of `in`
    channels. `strides`, `dilations` and the pairs in `explicit_paddings` follow `data_format`; `use_cudnn_on_gpu` is
    ignored."""
    geometry = _geometry(x.shape, weights.shape, **window)
    if _takes_library(xp, geometry, x):
        return xp.convolutions.forward(geometry, x, weights)
    output = (xp.zeros if 0 in x.shape else xp.empty)(geometry.output_shape, dtype=x.dtype)
    x, y = _channels_last(xp, x, geometry.data_format), _channels_last(xp, output, geometry.data_format)
    matrices = _by_group(xp, weights, geometry.groups)
    for block in geometry.blocks():
        results = y[block.outputs]
        if geometry.is_depthwise and block.is_compact:
            lines = _lines_of(xp, x, block)
            repeated = xp.tile(weights[:, :, 0, :], (1, 1, lines.shape[-1] // geometry.channels))
            results[...] = xp.reshape(xp.einsum("nyijxc,ijc->nyxc", lines, repeated), results.shape)
        elif geometry.groups == 1 and geometry.data_format == "NHWC":  # The block's results are one contiguous matrix.
            matrix = xp.reshape(results, (1, -1, geometry.filters), copy=False)
            xp.matmul(_patches(xp, x, block, 1), matrices, out=matrix)
        else:
            results[...] = _merge_groups(xp, _patches(xp, x, block, geometry.groups) @ matrices, results.shape)
    return output


@with_window
def _filter_grad_shape(x: Operand, filter_sizes: HostArray, out_backprop: Operand, **window: Any) -> Shape:
    shape = rules.shape_vector("filter_sizes", filter_sizes)
    _geometry(x.shape, shape, **window).require_output(out_backprop)
    return shape


@FAMILY.op(
    "Conv2DBackpropFilter",
    "input: T, const filter_sizes: int32, out_backprop: T -> output: T",
    attrs={"T": attrs.dtype(dtypes.FLOATS), **_WINDOW},
    shape=_filter_grad_shape,
    grad=_OF_BACKPROP_FILTER,
)
@with_window
def conv2d_backprop_filter(
    xp: Namespace, x: Array, filter_sizes: HostArray, out_backprop: Array, **window: Any
) -> Array:
    """The gradient of `Conv2D` with respect to its filter, whose shape is `filter_sizes`."""
    shape = tuple(filter_sizes.tolist())
    geometry = _geometry(x.shape, shape, **window)
    if _takes_library(xp, geometry, x):
        return xp.convolutions.by_filter(geometry, x, out_backprop)
    x, dy = _channels_last(xp, x, geometry.data_format), _channels_last(xp, out_backprop, geometry.data_format)
    matrices = xp.zeros((geometry.groups, math.prod(shape[:-1]), geometry.filters // geometry.groups), dtype=x.dtype)
    for block in geometry.blocks():
        if geometry.is_depthwise and block.is_compact:
            lines = _lines_of(xp, x, block)
            gradients = xp.reshape(dy[block.outputs], (*lines.shape[:2], *lines.shape[4:]))
            sums = xp.reshape(
                xp.einsum("nyijxc,nyxc->ijc", lines, gradients), (matrices.shape[1], -1, geometry.channels)
            )
            matrices[:, :, 0] += xp.sum(sums, axis=1).mT
        else:
            matrices += _patches(xp, x, block, geometry.groups).mT @ _by_group(xp, dy[block.outputs], geometry.groups)
    return _merge_groups(xp, matrices, shape)


def _input_shape(input_sizes: HostArray, weights: Array, out_backprop: Array, data_format: str) -> Shape:
    sizes = rules.shape_vector("input_sizes", input_sizes)
    if len(sizes) != 2:
        return sizes
    return _reorder((out_backprop.shape[0], *sizes, weights.shape[2]), "NHWC", data_format)


@with_window
def _input_grad_shape(input_sizes: HostArray, weights: Operand, out_backprop: Operand, **window: Any) -> Shape:
    rules.require_rank("filter", weights, RANK)
    rules.require_rank("out_backprop", out_backprop, RANK)
    shape = _input_shape(input_sizes, weights, out_backprop, window["data_format"])
    _geometry(shape, weights.shape, **window).require_output(out_backprop)
    return shape


@FAMILY.op(
    "Conv2DBackpropInput",
    "const input_sizes: int32, filter: T, out_backprop: T -> output: T",
    attrs={"T": _FLOAT_OR_INT32, **_WINDOW},
    shape=_input_grad_shape,
    grad=_OF_BACKPROP_INPUT,
)
@with_window
def conv2d_backprop_input(
    xp: Namespace, input_sizes: HostArray, weights: Array, out_backprop: Array, **window: Any
) -> Array:
    """The gradient of `Conv2D` with respect to its input, also known as transposed convolution. `input_sizes` is the
    input's shape, or only its height and width."""
    shape = _input_shape(input_sizes, weights, out_backprop, window["data_format"])
    geometry = _geometry(shape, weights.shape, **window)
    if _takes_library(xp, geometry, weights):
        return xp.convolutions.by_input(geometry, weights, out_backprop)
    data_format = geometry.data_format
    dy, matrices = _channels_last(xp, out_backprop, data_format), _by_group(xp, weights, geometry.groups)
    is_planar = geometry.groups == 1 and geometry.channels < _SHORT_RUN
    layout = "NCHW" if is_planar else data_format
    dx = _channels_last(xp, xp.zeros(_reorder(shape, data_format, layout), dtype=weights.dtype), layout)
    for block in geometry.blocks():
        patches_shape = block.patches_shape(geometry.channels)
        if geometry.is_depthwise:
            factors = dy[block.outputs][:, :, :, None, None, :], weights[:, :, 0, :]
            pairs = (block.overlaps(xp, xp.broadcast_to(factor, patches_shape), dx) for factor in factors)
            for (gradient, in_input), (weight, _) in zip(*pairs, strict=True):
                in_input += gradient * weight
            continue
        gradients = _by_group(xp, dy[block.outputs], geometry.groups)
        if is_planar:
            patches = xp.reshape((matrices @ gradients.mT).mT, patches_shape)
        else:
            by_tap = xp.reshape(gradients @ matrices.mT, (geometry.groups, -1, weights.shape[2]))
            patches = _merge_groups(xp, by_tap, patches_shape)
        for in_patches, in_input in block.overlaps(xp, patches, dx):
            in_input += in_patches
    return xp.asarray(xp.permute_dims(dx, _reorder((0, 1, 2, 3), "NHWC", data_format)), order="C")
