"""Casts between dtypes, and the parts of complex numbers."""

from teletensor.common.dtypes import COMPLEX, COMPLEX64, FLOAT32, FLOAT64, MANTISSA_BITS, NUMBERS, DType
from teletensor.common.ops import attrs, derivatives, rules
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Casts and complex numbers", is_elementwise=True)

_PART_DTYPE = attrs.dtype((FLOAT32, FLOAT64), FLOAT32)
_COMPLEX_DTYPE = attrs.dtype(COMPLEX, COMPLEX64)
TO_REAL = FAMILY.having(attrs={"T": _COMPLEX_DTYPE, "Tout": _PART_DTYPE}, shape=rules.unchanged)


@FAMILY.op(
    "Cast",
    "x: SrcT -> y: DstT",
    attrs={"SrcT": attrs.dtype(), "DstT": attrs.dtype(), "Truncate": attrs.flag(False)},
    shape=rules.unchanged,
    grad={"x": lambda xp, g: g},
    stays_whole=lambda bound: bound["SrcT"] == bound["DstT"],
    takes_out=True,
)
def cast(xp: Namespace, x: Array, out: Array = None, *, SrcT: DType, DstT: DType, Truncate: bool) -> Array:
    """Converts to `DstT`: complex numbers lose their imaginary part, and floats round toward zero to become integers.

    `Truncate` cuts off the mantissa bits that a narrower float lacks, rather than rounding to the nearest.
    """
    if SrcT.kind == "c" and DstT.kind != "c":
        x = xp.real(x)
    if Truncate and SrcT in MANTISSA_BITS and DstT in MANTISSA_BITS:
        x = _truncated(xp, x, MANTISSA_BITS[SrcT] - MANTISSA_BITS[DstT])
    if out is None:
        return xp.astype(x, DstT, copy=False)
    xp.cast_into(out, x)
    return out


def _truncated(xp: Namespace, x: Array, dropped_bits: int) -> Array:
    if dropped_bits <= 0:
        return x
    if x.dtype in COMPLEX:
        return xp.complex_from_parts(*(xp.truncate_mantissa(part(x), dropped_bits) for part in (xp.real, xp.imag)))
    return xp.truncate_mantissa(x, dropped_bits)


@FAMILY.op(
    "Complex",
    "real: T, imag: T -> out: Tout",
    attrs={"T": _PART_DTYPE, "Tout": _COMPLEX_DTYPE},
    shape=rules.broadcast,
    grad={"real": lambda xp, g: g, "imag": lambda xp, g: -xp.imag(g)},
)
def from_parts(xp: Namespace, real: Array, imag: Array, *, Tout: DType) -> Array:
    """Pairs real and imaginary parts, which broadcast. `Tout` is complex64 unless set, even for float64 parts."""
    return xp.astype(xp.complex_from_parts(real, imag), Tout, copy=False)


@TO_REAL.op("Real", "input: T -> output: Tout", grad={"input": lambda xp, g: g}, is_view=True)
def real_part(xp: Namespace, x: Array, *, Tout: DType) -> Array:
    """The real part. `Tout` is float32 unless set."""
    return xp.astype(xp.real(x), Tout, copy=False)


@TO_REAL.op("Imag", "input: T -> output: Tout", grad={"input": lambda xp, g: g * -1j}, is_view=True)
def imaginary_part(xp: Namespace, x: Array, *, Tout: DType) -> Array:
    """The imaginary part. `Tout` is float32 unless set."""
    return xp.astype(xp.imag(x), Tout, copy=False)


@TO_REAL.op("ComplexAbs", "x: T -> y: Tout", grad=derivatives.OF["abs"])
def magnitude(xp: Namespace, x: Array, *, Tout: DType) -> Array:
    """The magnitude. `Tout` is float32 unless set."""
    return xp.astype(xp.abs(x), Tout, copy=False)


FAMILY.add(
    "Conj",
    "input: T -> output: T",
    "The complex conjugate.",
    attrs={"T": _COMPLEX_DTYPE},
    shape=rules.unchanged,
    kernel="conj",
    grad={"input": lambda xp, g: g.conj()},
)


def _bitcast_shape(x: Operand, *, type: DType) -> Shape:
    if x.dtype.itemsize >= type.itemsize:
        return x.shape if x.dtype.itemsize == type.itemsize else (*x.shape, x.dtype.itemsize // type.itemsize)
    count = type.itemsize // x.dtype.itemsize
    rules.require(x.shape[-1:] == (count,), f"the last axis of shape {x.shape} must hold the {count} parts of a {type}")
    return x.shape[:-1]


@FAMILY.op(
    "Bitcast",
    "input: T -> output: type",
    attrs={"T": attrs.dtype(NUMBERS), "type": attrs.dtype(NUMBERS)},
    shape=_bitcast_shape,
    is_elementwise=False,
    is_view=True,
)
def bitcast(xp: Namespace, x: Array, *, type: DType) -> Array:
    """Reads the same bytes as another dtype. A narrower one adds a last axis, and a wider one removes it."""
    return xp.reshape(xp.ascontiguousarray(x).view(type), _bitcast_shape(x, type=type))
