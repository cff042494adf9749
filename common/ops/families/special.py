"""SciPy's special functions: those that SciPy itself looks for in an array namespace."""

import math
from collections.abc import Mapping

from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, UnimplementedError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attrs
from teletensor.common.ops.gradients import Partials, Unknown
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("Special functions", origin=Origin.TELETENSOR, is_elementwise=True)

# The op and its functions, by the number of arguments.
OP_TYPES = {1: "ArraySpecialUnary", 2: "ArraySpecialBinary", 3: "ArraySpecialTernary"}
FUNCTIONS = {
    1: """cbrt cosdg cosm1 cotdg ellipk ellipkm1 entr erf erfc erfcx erfinv exp1 exp10 exp2 expi expit exprel gamma
    gammaln gammasgn i0 i0e i1 i1e j0 j1 k0 k0e k1 k1e log_expit log_ndtr loggamma logit ndtr ndtri psi rgamma sinc
    sindg spence tandg y0 y1 zeta zetac""".split(),  # noqa: SIM905
    2: """betaln binom boxcox boxcox1p chdtr chdtrc chdtri expn gammainc gammaincc gammainccinv gammaincinv huber
    inv_boxcox inv_boxcox1p kl_div pdtr pdtrc pdtri poch polygamma pseudo_huber rel_entr stdtr stdtrit xlog1py xlogy yn
    zeta""".split(),  # noqa: SIM905
    3: """bdtr bdtrc bdtri betainc betaincc betaincinv fdtr fdtrc fdtri gdtr gdtrc hyp1f1 lpmv nbdtr nbdtrc nbdtri
    radian""".split(),  # noqa: SIM905
}
TAKE_COMPLEX = frozenset(
    "erf erfc erfcx exp1 expi gamma log_ndtr loggamma ndtr psi rgamma sinc spence xlog1py xlogy".split()  # noqa: SIM905
)

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_DEGREE = math.pi / 180
_OVERFLOWING = 1000  # An exponent past the range of every float. On far larger ones, the series of hyp1f1 never ends.


def _over(xp: Namespace, x: Array, y: Array, limit: float) -> Array:
    """`x / y`, but `limit` where `y` is 0."""
    return xp.where(y == 0, limit, x / xp.where(y == 0, 1, y))


def _ratio(xp: Namespace, x: Array, y: Array) -> Array:
    """`x / y`, but 0 wherever `x` is 0."""
    return x / xp.where((x == 0) & (y == 0), 1, y)


def _gamma_density(xp: Namespace, a: Array, x: Array) -> Array:
    return xp.exp(xp.special.xlogy(a - 1, x) - x - xp.special.gammaln(a))


def _beta_density(xp: Namespace, a: Array, b: Array, x: Array) -> Array:
    return xp.exp(xp.special.xlogy(a - 1, x) + xp.special.xlog1py(b - 1, -x) - xp.special.betaln(a, b))


def _student_density(xp: Namespace, df: Array, t: Array) -> Array:
    return xp.exp(-(df + 1) / 2 * xp.log1p(t * t / df) - xp.special.betaln(df / 2, 0.5)) / xp.sqrt(df)


def _trigamma(xp: Namespace, x: Array) -> Array:
    if x.dtype.kind == "c":
        raise UnimplementedError("psi has no gradient for complex numbers")
    return xp.special.polygamma(1, x)


KNOWN_PARTIALS: Mapping[str, Partials] = {
    "cbrt": {"x": lambda xp, output: 1 / (3 * output * output)},
    "cosdg": {"x": lambda xp, x: -_DEGREE * xp.special.sindg(x)},
    "cosm1": {"x": lambda xp, x: -xp.sin(x)},
    "cotdg": {"x": lambda xp, output: -_DEGREE * (1 + output * output)},
    "entr": {"x": lambda xp, x: -(1 + xp.log(x))},
    "erf": {"x": lambda xp, x: _ERF_SLOPE * xp.exp(-x * x)},
    "erfc": {"x": lambda xp, x: -_ERF_SLOPE * xp.exp(-x * x)},
    "erfcx": {"x": lambda xp, x, output: 2 * x * output - _ERF_SLOPE},
    "erfinv": {"x": lambda xp, output: xp.exp(output * output) / _ERF_SLOPE},
    "exp1": {"x": lambda xp, x: -xp.exp(-x) / x},
    "exp10": {"x": lambda xp, output: math.log(10) * output},
    "exp2": {"x": lambda xp, output: math.log(2) * output},
    "expi": {"x": lambda xp, x: xp.exp(x) / x},
    "expit": {"x": lambda xp, output: output * (1 - output)},
    "exprel": {"x": lambda xp, x: xp.special.hyp1f1(2, 3, xp.minimum(x, _OVERFLOWING)) / 2},
    "gamma": {"x": lambda xp, x, output: output * xp.special.psi(x)},
    "gammaln": {"x": lambda xp, x: xp.special.psi(x)},
    "gammasgn": {"x": lambda xp: None},
    "i0": {"x": lambda xp, x: xp.special.i1(x)},
    "i0e": {"x": lambda xp, x, output: xp.special.i1e(x) - xp.sign(x) * output},
    "i1": {"x": lambda xp, x, output: xp.special.i0(x) - _over(xp, output, x, 0.5)},
    "i1e": {"x": lambda xp, x, output: xp.special.i0e(x) - _over(xp, output, x, 0.5) - xp.sign(x) * output},
    "j0": {"x": lambda xp, x: -xp.special.j1(x)},
    "j1": {"x": lambda xp, x, output: xp.special.j0(x) - _over(xp, output, x, 0.5)},
    "k0": {"x": lambda xp, x: -xp.special.k1(x)},
    "k0e": {"x": lambda xp, x, output: output - xp.special.k1e(x)},
    "k1": {"x": lambda xp, x, output: -(xp.special.k0(x) + output / x)},
    "k1e": {"x": lambda xp, x, output: output - xp.special.k0e(x) - output / x},
    "log_expit": {"x": lambda xp, x: xp.special.expit(-x)},
    "log_ndtr": {"x": lambda xp, x: 2 * _NORMAL_PEAK / xp.special.erfcx(-x / math.sqrt(2))},
    "loggamma": {"x": lambda xp, x: xp.special.psi(x)},
    "logit": {"x": lambda xp, x: 1 / (x * (1 - x))},
    "ndtr": {"x": lambda xp, x: _NORMAL_PEAK * xp.exp(-x * x / 2)},
    "ndtri": {"x": lambda xp, output: xp.exp(output * output / 2) / _NORMAL_PEAK},
    "psi": {"x": lambda xp, x: _trigamma(xp, x)},
    "sinc": {"x": lambda xp, x, output: _over(xp, xp.cos(math.pi * x) - output, x, 0)},
    "sindg": {"x": lambda xp, x: _DEGREE * xp.special.cosdg(x)},
    "spence": {"x": lambda xp, x: _over(xp, xp.log(x), 1 - x, -1)},
    "tandg": {"x": lambda xp, output: _DEGREE * (1 + output * output)},
    "y0": {"x": lambda xp, x: -xp.special.y1(x)},
    "y1": {"x": lambda xp, x, output: xp.special.y0(x) - output / x},
    "betaln": {
        "x": lambda xp, x, y: xp.special.psi(x) - xp.special.psi(x + y),
        "y": lambda xp, x, y: xp.special.psi(y) - xp.special.psi(x + y),
    },
    "boxcox": {"x": lambda xp, x, y: x ** (y - 1)},
    "boxcox1p": {"x": lambda xp, x, y: (1 + x) ** (y - 1)},
    "chdtr": {"y": lambda xp, x, y: _gamma_density(xp, x / 2, y / 2) / 2},
    "chdtrc": {"y": lambda xp, x, y: -_gamma_density(xp, x / 2, y / 2) / 2},
    "gammainc": {"y": lambda xp, x, y: _gamma_density(xp, x, y)},
    "gammaincc": {"y": lambda xp, x, y: -_gamma_density(xp, x, y)},
    "gammainccinv": {"y": lambda xp, x, output: -1 / _gamma_density(xp, x, output)},
    "gammaincinv": {"y": lambda xp, x, output: 1 / _gamma_density(xp, x, output)},
    "huber": {
        "x": lambda xp, x, y: xp.maximum(xp.abs(y) - x, 0),
        "y": lambda xp, x, y: xp.maximum(xp.minimum(y, x), -x),
    },
    "kl_div": {"x": lambda xp, x, y: xp.log(x / y), "y": lambda xp, x, y: 1 - _ratio(xp, x, y)},
    "polygamma": {"y": lambda xp, x, y: xp.special.polygamma(x + 1, y)},
    "pseudo_huber": {"y": lambda xp, x, y: y / xp.sqrt(1 + (y / x) ** 2)},
    "rel_entr": {"x": lambda xp, x, y: 1 + xp.log(x / y), "y": lambda xp, x, y: -_ratio(xp, x, y)},
    "stdtr": {"y": lambda xp, x, y: _student_density(xp, x, y)},
    "stdtrit": {"y": lambda xp, x, output: 1 / _student_density(xp, x, output)},
    "xlog1py": {"x": lambda xp, y: xp.log1p(y), "y": lambda xp, x, y: _ratio(xp, x, 1 + y)},
    "xlogy": {"x": lambda xp, y: xp.log(y), "y": lambda xp, x, y: _ratio(xp, x, y)},
    "zeta": {"y": lambda xp, x, y: -x * xp.special.zeta(x + 1, y)},
    "betainc": {"z": lambda xp, x, y, z: _beta_density(xp, x, y, z)},
    "betaincc": {"z": lambda xp, x, y, z: -_beta_density(xp, x, y, z)},
    "betaincinv": {"z": lambda xp, x, y, output: 1 / _beta_density(xp, x, y, output)},
    "hyp1f1": {"z": lambda xp, x, y, z: x / y * xp.special.hyp1f1(x + 1, y + 1, z)},
}


def _shape(*operands: Operand, function: str) -> Shape:
    dtype = operands[0].dtype
    if dtype.kind == "c" and function not in TAKE_COMPLEX:
        raise InvalidArgumentError(f"{function} takes real numbers, not {dtype}")
    return rules.broadcast(*operands)


def _kernel(xp: Namespace, *inputs: Array, function: str) -> Array:
    return xp.special_function(function, *inputs)


def _add(names: str) -> None:
    def partials(bound: Attrs) -> Partials:
        function = bound["function"]
        known = KNOWN_PARTIALS.get(function, {})
        return {
            name: known.get(name) or Unknown(f"{function} has no gradient with respect to its argument {number}")
            for number, name in enumerate(names, 1)
        }

    FAMILY.add(
        OP_TYPES[len(names)],
        ", ".join(f"{name}: T" for name in names) + " -> output: T",
        f"`scipy.special.<function>({', '.join(names)})`, element by element.",
        attrs={"function": attrs.string(allowed=tuple(FUNCTIONS[len(names)])), "T": attrs.dtype(dtypes.INEXACT)},
        shape=_shape,
        kernel=_kernel,
        grad=partials,
        widen=True,
    )


_add("x")
_add("xy")
_add("xyz")
