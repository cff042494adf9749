"""The geometry of a window that slides over a tensor, one axis at a time.

A *tap* is one position within a window. Attrs can make the padding arbitrarily large, so a kernel must visit only the
places where a window overlaps the input.
"""

from collections.abc import Iterator
from typing import NamedTuple

from teletensor.common.errors import UnimplementedError
from teletensor.common.ops.rules import require
from teletensor.common.specs import Shape

RANK = 4


class Run(NamedTuple):
    """Input elements that either one tap reads for several windows, or one window reads with several taps."""

    windows: int | slice
    taps: int | slice
    inputs: slice


class Sweep(NamedTuple):
    """Along an axis of `size` elements, tap `t` of window `w` reads element `start + w * stride + t * dilation`."""

    size: int
    windows: int
    taps: int
    start: int
    stride: int
    dilation: int

    @property
    def is_identity(self) -> bool:
        return self.taps == self.stride == 1 and self.windows == self.size

    @property
    def extent(self) -> int:
        """The distance from the first window's first tap to the last window's last tap, padding included."""
        return (self.windows - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    def covered(self) -> tuple[slice, slice]:
        """The overlap of the extent and the input, as a slice of each."""
        return self._clip(self.start, 1, self.extent) or (slice(0), slice(0))

    def runs(self) -> Iterator[Run]:
        """Covers each pair of window and tap that lies on the input, giving every window its taps in order.

        It loops over taps or windows, whichever are fewer, so 2x2 and global windows both take a few long runs.
        """
        if self.taps <= self.windows:
            for tap in range(self.taps):
                if found := self._clip(self.start + tap * self.dilation, self.stride, self.windows):
                    yield Run(found[0], tap, found[1])
        else:
            for window in range(self.windows):
                if found := self._clip(self.start + window * self.stride, self.dilation, self.taps):
                    yield Run(window, *found)

    def split(self, most: int) -> Iterator[tuple[slice, "Sweep"]]:
        """Cuts the sweep into parts of at most `most` windows, and says which windows each one has."""
        for first in range(0, self.windows, most):
            count = min(most, self.windows - first)
            yield slice(first, first + count), self._replace(windows=count, start=self.start + first * self.stride)

    def _clip(self, origin: int, step: int, count: int) -> tuple[slice, slice] | None:
        """Which of the `count` positions from `origin` lie on the input, and the input's slice at those positions."""
        first = max(0, -(origin // step))
        last = min(count - 1, (self.size - 1 - origin) // step)
        if first > last:
            return None
        return slice(first, last + 1), slice(origin + first * step, origin + last * step + 1, step)


def spatial_axes(data_format: str) -> tuple[int, int]:
    if len(data_format) != RANK:
        raise UnimplementedError(f"data_format {data_format!r} is not supported; use 'NHWC' or 'NCHW'")
    return data_format.index("H"), data_format.index("W")


def require_per_axis(name: str, values: Shape) -> None:
    require(len(values) == RANK and min(values) > 0, f"{name} must be {RANK} positive numbers, not {list(values)}")


def pads_per_axis(padding: str, explicit_paddings: Shape, data_format: str) -> list[tuple[int, int] | None]:
    """Returns the padding before and after each axis. None stands for as much as SAME needs."""
    spatial = spatial_axes(data_format)
    if padding != "EXPLICIT":
        require(not explicit_paddings, f"explicit_paddings must be empty when padding is {padding!r}")
        return [None if padding == "SAME" else (0, 0)] * RANK
    require(
        len(explicit_paddings) == 2 * RANK and min(explicit_paddings) >= 0,
        f"explicit_paddings must be {2 * RANK} numbers, none negative, not {list(explicit_paddings)}",
    )
    pads = list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))
    require(
        all(axis in spatial or pad == (0, 0) for axis, pad in enumerate(pads)),
        f"explicit_paddings {list(explicit_paddings)} may pad only height and width",
    )
    return [*pads]


def sweep(size: int, taps: int, stride: int, pad: tuple[int, int] | None, dilation: int = 1) -> Sweep:
    span = (taps - 1) * dilation + 1
    if pad is None:
        windows = -(-size // stride)
        before = max(0, (windows - 1) * stride + span - size) // 2
    else:
        before, padded = pad[0], size + sum(pad)
        # TensorFlow rounds the count toward zero, so a window that overhangs by under two strides gives an empty axis.
        require(span - padded < 2 * stride, f"a window that spans {span} does not fit a padded size of {padded}")
        windows = max(0, (padded - span) // stride + 1)
    return Sweep(size, windows, taps, -before, stride, dilation)
