"""Discrete Fourier transforms along one axis. A transform over several axes is a chain of these."""

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.ops import attrs, batches, rules, scratch
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("Fourier transforms", origin=Origin.TELETENSOR)

# The spectrum of a real signal is symmetric, so these give, or take, only its first half.
FROM_REAL = ("rfft", "ihfft")
TO_REAL = ("irfft", "hfft")
_TRANSPOSES = {"fft": "fft", "ifft": "ifft", "rfft": "fft", "ihfft": "ifft", "irfft": "ihfft", "hfft": "rfft"}
_TYPE = attrs.dtype((dtypes.FLOAT32, dtypes.FLOAT64, *dtypes.COMPLEX))


def result_dtype(function: str, dtype: DType) -> DType:
    return dtypes.real_of(dtype) if function in TO_REAL else dtypes.complex_of(dtype)


def _points(function: str, n: int, size: int) -> int:
    return n or (2 * (size - 1) if function in TO_REAL else size)


def _shape(x: Operand, *, function: str, n: int, axis: int, Tout: DType) -> Shape:
    rules.require(function not in FROM_REAL or x.dtype.kind == "f", f"{function} takes real numbers, not {x.dtype}")
    wanted = result_dtype(function, x.dtype)
    rules.require(Tout == wanted, f"Tout must be {wanted}, but is {Tout}")
    axis = rules.axis_index(axis, x.ndim)
    points = _points(function, n, x.shape[axis])
    rules.require(points > 0, f"axis {axis} of shape {x.shape} is too short for {function}")
    return rules.resized(x.shape, axis, points // 2 + 1 if function in FROM_REAL else points)


def _gradient(xp: Namespace, g: Array, x_shape: Shape, function: str, n: int, axis: int, norm: str) -> Array:
    size = x_shape[axis]
    points = _points(function, n, size)
    result = getattr(xp.fft, _TRANSPOSES[function])(xp.moveaxis(g, axis, -1), n=points, norm=norm)
    if function in TO_REAL:
        result[..., 1 : (points + 1) // 2] *= 2  # Each of these also stands for its mirror image.
    if (cropped := size - result.shape[-1]) > 0:
        result = xp.concat([result, xp.zeros((*result.shape[:-1], cropped), dtype=result.dtype)], axis=-1)
    return xp.moveaxis(result[..., :size], -1, axis)


@FAMILY.op(
    "ArrayFft",
    "x: T -> y: Tout",
    attrs={
        "function": attrs.string(allowed=tuple(_TRANSPOSES)),
        "n": attrs.integer(0, minimum=0),
        "axis": attrs.integer(-1),
        "norm": attrs.string("backward", ("backward", "ortho", "forward")),
        "T": _TYPE,
        "Tout": _TYPE,
    },
    shape=_shape,
    grad={"x": _gradient},
    batch_axes=batches.beside_axis,
    scratch=scratch.transform,
)
def transform(xp: Namespace, x: Array, *, function: str, n: int, axis: int, norm: str, Tout: DType) -> Array:
    """NumPy's transform of that name over `n` points, to which `axis` is cut or padded. 0 takes its length."""
    if not x.size:
        return xp.zeros(_shape(x, function=function, n=n, axis=axis, Tout=Tout), dtype=Tout)
    return getattr(xp.fft, function)(x, n=n or None, axis=axis, norm=norm)
