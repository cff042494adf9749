"""The draws of NumPy's `Generator` that TensorFlow's stateless ops lack. They take the same kind of seed."""

from collections.abc import Callable
from typing import Any

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.families.random import generator_of, stateless_shape
from teletensor.common.ops.gradients import ZERO
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("Random", origin=Origin.TELETENSOR, is_random=True)

# How many parameters each distribution takes. Location and scale are left out, since arithmetic can apply them.
PARAMETER_COUNTS = {
    **dict.fromkeys(("gumbel", "laplace", "standard_exponential"), 0),
    **dict.fromkeys(("chisquare", "geometric", "poisson", "standard_gamma", "standard_t"), 1),
    **dict.fromkeys(("beta", "binomial"), 2),
}


def _checked(draw: Callable[..., Any], *arguments: Any, **options: Any) -> HostArray:
    """NumPy checks the parameters' values, and its messages name them as the user knows them."""
    try:
        return np.asarray(draw(*arguments, **options))
    except (ValueError, OverflowError) as error:
        raise InvalidArgumentError(str(error)) from None


def _shape_of_draw(shape: HostArray, seed: Operand, *parameters: Operand) -> Shape:
    sizes = stateless_shape(shape, seed)
    joint = rules.broadcast_shapes(sizes, *(parameter.shape for parameter in parameters))
    rules.require(joint == sizes, f"the parameters need shape {joint}, but {sizes} was asked for")
    return sizes


def _sample_shape(shape: HostArray, seed: Operand, parameters: list[Operand], *, distribution: str) -> Shape:
    count = PARAMETER_COUNTS[distribution]
    rules.require(len(parameters) == count, f"{distribution} takes {count} parameters, not {len(parameters)}")
    return _shape_of_draw(shape, seed, *parameters)


@FAMILY.op(
    "ArrayRandom",
    "const shape: int64, seed: int64, parameters: N * float64 -> output: dtype",
    attrs={
        "distribution": attrs.string(allowed=tuple(PARAMETER_COUNTS)),
        "dtype": attrs.dtype(dtypes.REALS, dtypes.FLOAT64),
        "N": attrs.integer(minimum=0),
    },
    shape=_sample_shape,
)
def sample(
    xp: Namespace, shape: HostArray, seed: Array, parameters: list[Array], *, distribution: str, dtype: DType
) -> Array:
    """Values from the method of NumPy's `Generator` that `distribution` names, as `dtype`."""
    given = [xp.to_host(parameter) for parameter in parameters]
    if distribution == "binomial":
        given[0] = given[0].astype(np.int64)
    values = _checked(getattr(generator_of(seed), distribution), *given, size=tuple(shape.tolist()))
    return xp.asarray(values.astype(dtype, copy=False))


_BOUND = attrs.dtype(dtypes.INTEGERS)


@FAMILY.op(
    "ArrayRandomIntegers",
    "const shape: int64, seed: int64, low: Tlow, high: Thigh -> output: dtype",
    attrs={
        "endpoint": attrs.flag(False),
        "dtype": attrs.dtype((dtypes.BOOL, *dtypes.INTEGERS), dtypes.INT64),
        "Tlow": _BOUND,
        "Thigh": _BOUND,
    },
    shape=_shape_of_draw,
)
def integers(
    xp: Namespace, shape: HostArray, seed: Array, low: Array, high: Array, *, endpoint: bool, dtype: DType
) -> Array:
    """Uniform integers from `low` up to `high`, which is included if `endpoint`. The bounds broadcast to `shape`."""
    bounds = xp.to_host(low), xp.to_host(high)
    return xp.asarray(_checked(generator_of(seed).integers, *bounds, tuple(shape.tolist()), dtype, endpoint))


def _choice_shape(shape: HostArray, seed: Operand, count: HostArray, p: list[Operand], *, replace: bool) -> Shape:
    sizes, population = stateless_shape(shape, seed), rules.int_scalar("count", count)
    drawn = Operand(dtypes.INT64, sizes).size
    rules.require(population >= (min(drawn, 1) if replace else drawn), f"{drawn} cannot be drawn out of {population}")
    rules.require(
        [it.shape for it in p] in ([], [(population,)]), f"p must be one vector of {population} probabilities"
    )
    return sizes


@FAMILY.op(
    "ArrayRandomChoice",
    "const shape: int64, seed: int64, const count: int64, p: N * T -> output: int64",
    attrs={
        "replace": attrs.flag(True),
        "N": attrs.integer(minimum=0),
        "T": attrs.dtype((dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64), dtypes.FLOAT64),
    },
    shape=_choice_shape,
    grad=ZERO,
)
def choice(xp: Namespace, shape: HostArray, seed: Array, count: HostArray, p: list[Array], *, replace: bool) -> Array:
    """Indices below `count`, all different unless `replace`. `p` holds their probabilities, or is an empty list."""
    chances = xp.to_host(p[0]) if p else None
    return xp.asarray(_checked(generator_of(seed).choice, int(count), tuple(shape.tolist()), replace, chances))
