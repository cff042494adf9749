"""The `fft` extension. As in NumPy, every transform but those of real signals takes real or complex numbers."""

from collections.abc import Callable, Sequence
from typing import Any

from teletensor.client.arrays.arguments import Array, Axes, distinct_axes, integer, integers, one_axis, placed
from teletensor.client.arrays.calls import call, operand
from teletensor.client.arrays.creation import arange
from teletensor.client.arrays.floating import floating
from teletensor.client.arrays.manipulation import roll
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.families.fourier import FROM_REAL, result_dtype


def _transform(function: str, x: Array, n: int | None, axis: int, norm: str | None) -> Array:
    x = floating(x)
    if x.dtype in dtypes.HALVES:
        x = x.astype(dtypes.FLOAT32)
    if function in FROM_REAL and x.dtype.kind == "c":
        raise InvalidTypeError(f"{function} takes real numbers, not {x.dtype}.")
    points = 0 if n is None else _count(n)
    attrs: dict[str, Any] = {"n": points, "axis": integer(axis, "axis"), "norm": norm or "backward"}
    return call("ArrayFft", x, function=function, Tout=result_dtype(function, x.dtype), **attrs)


def _one_axis(function: str) -> Callable[..., Array]:
    def transform(x: Array, /, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
        return _transform(function, x, n, axis, norm)

    return _named(function, transform)


def _several_axes(name: str, last: str, others: str, default_axes: Axes = None) -> Callable[..., Array]:
    """The transform `last` along the last of the axes, and `others` along the rest."""

    def transform(
        x: Array, /, s: Sequence[int] | None = None, axes: Axes = default_axes, norm: str | None = "backward"
    ) -> Array:
        x = operand(x)
        given = None if s is None else integers(s, "s")
        axes = range(-(x.ndim if given is None else len(given)), 0) if axes is None else integers(axes, "axes")
        if given is not None and len(given) != len(axes):
            raise InvalidArgumentError(f"`s` has {len(given)} sizes for {len(axes)} axes.")
        sizes = [None] * len(axes) if given is None else given
        steps = [
            (last if place == len(axes) - 1 else others, x.shape[one_axis(axis, x.ndim)] if n == -1 else n, axis)
            for place, (n, axis) in enumerate(zip(sizes, axes, strict=True))
        ]
        # The real transform comes first in a forward FFT, and last in an inverse one.
        for function, n, axis in steps if last == "irfft" else reversed(steps):
            x = _transform(function, x, n, axis, norm)
        return x if steps else x.copy()

    return _named(name, transform)


def _named(name: str, function: Callable[..., Array]) -> Callable[..., Array]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`numpy.fft.{name}`, computed on a worker."
    return function


fft = _one_axis("fft")
ifft = _one_axis("ifft")
rfft = _one_axis("rfft")
irfft = _one_axis("irfft")
hfft = _one_axis("hfft")
ihfft = _one_axis("ihfft")
fftn = _several_axes("fftn", "fft", "fft")
ifftn = _several_axes("ifftn", "ifft", "ifft")
rfftn = _several_axes("rfftn", "rfft", "fft")
irfftn = _several_axes("irfftn", "irfft", "ifft")
fft2 = _several_axes("fft2", "fft", "fft", (-2, -1))
ifft2 = _several_axes("ifft2", "ifft", "ifft", (-2, -1))
rfft2 = _several_axes("rfft2", "rfft", "fft", (-2, -1))
irfft2 = _several_axes("irfft2", "irfft", "ifft", (-2, -1))


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    n = _count(n)
    with placed(device):
        return _frequencies(ifftshift(arange(-(n // 2), (n + 1) // 2)), n * d, dtype)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: DeviceLike | None = None) -> Array:
    n = _count(n)
    with placed(device):
        return _frequencies(arange(n // 2 + 1), n * d, dtype)


def fftshift(x: Array, /, axes: Axes = None) -> Array:
    return _shift(operand(x), axes, 1)


def ifftshift(x: Array, /, axes: Axes = None) -> Array:
    return _shift(operand(x), axes, -1)


def _count(n: int) -> int:
    if (n := integer(n, "n")) < 1:
        raise InvalidArgumentError(f"A transform needs at least one point, not {n}.")
    return n


def _frequencies(cycles: Array, duration: float, dtype: Any) -> Array:
    if dtype is not None and dtypes.as_dtype(dtype) not in dtypes.FLOATS:
        raise InvalidTypeError(f"Frequencies are real floats, not {dtypes.as_dtype(dtype)}.")
    return (cycles * (1 / duration)).astype(dtypes.FLOAT64 if dtype is None else dtype, copy=False)


def _shift(x: Array, axes: Axes, direction: int) -> Array:
    axes = distinct_axes(range(x.ndim) if axes is None else axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axis=axes)
