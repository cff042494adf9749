"""Draws that continue the stream of one of NumPy's generators, and so give exactly the values that it would.

A generator's state travels as a vector of integers. A worker checks it, because with some states
rejection sampling would never end.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.registry import Array, Family, Namespace, Operand, Origin
from teletensor.common.specs import Shape

FAMILY = Family("Random", origin=Origin.TELETENSOR, is_random=True)

HostGenerator = np.random.Generator | np.random.RandomState
REQUIRED = object()


class Method(NamedTuple):
    """`parameters` come before `size`, and have these defaults. `dtype` is that of the result, by default."""

    parameters: dict[str, Any]
    dtype: DType = dtypes.FLOAT64


_SPREAD = Method({"loc": 0.0, "scale": 1.0})
_BOUNDS = Method({"low": REQUIRED, "high": None}, dtypes.INT64)
METHODS = {
    **dict.fromkeys(("random", "standard_cauchy", "standard_exponential", "standard_normal"), Method({})),
    **dict.fromkeys(("gumbel", "laplace", "logistic", "normal"), _SPREAD),
    **dict.fromkeys(("chisquare", "standard_t"), Method({"df": REQUIRED})),
    **dict.fromkeys(("exponential", "rayleigh"), Method({"scale": 1.0})),
    **dict.fromkeys(("pareto", "power", "weibull"), Method({"a": REQUIRED})),
    **dict.fromkeys(("integers", "randint"), _BOUNDS),
    "beta": Method({"a": REQUIRED, "b": REQUIRED}),
    "binomial": Method({"n": REQUIRED, "p": REQUIRED}, dtypes.INT64),
    "gamma": Method({"shape": REQUIRED, "scale": 1.0}),
    "lognormal": Method({"mean": 0.0, "sigma": 1.0}),
    "poisson": Method({"lam": 1.0}, dtypes.INT64),
    "standard_gamma": Method({"shape": REQUIRED}),
    "triangular": Method({"left": REQUIRED, "mode": REQUIRED, "right": REQUIRED}),
    "uniform": Method({"low": 0.0, "high": 1.0}),
}
# Both draw indices below their first parameter. `choice` also takes `replace`, and perhaps `p`.
_INDEXING = {"choice": (2, 3), "permutation": (1,)}

_LONG_SHUFFLE = 1 << 18
_WORDS = 624  # In the Mersenne Twister's key.
_PCG_SIZE, _TWISTER_SIZE = 6, _WORDS + 3


def pack_state(generator: HostGenerator) -> HostArray | None:
    """None unless it is a `Generator` on PCG64 or a `RandomState` on MT19937, as both are by default."""
    if isinstance(generator, np.random.RandomState):
        state: Any = generator.get_state(legacy=False)
        if state["bit_generator"] != "MT19937":
            return None
        tail = [state["state"]["pos"], state["has_gauss"], np.float64(state["gauss"]).view(np.uint64)]
        return np.concatenate([state["state"]["key"], np.array(tail, np.uint64)])
    state = generator.bit_generator.state
    if state["bit_generator"] != "PCG64":
        return None
    halves = [half for name in ("state", "inc") for half in divmod(state["state"][name], 2**64)]
    return np.array([*halves, state["has_uint32"], state["uinteger"]], np.uint64)


def restore_state(generator: HostGenerator, packed: HostArray) -> None:
    if isinstance(generator, np.random.RandomState):
        key, (position, has_gauss, _) = packed[:_WORDS].astype(np.uint32), packed[_WORDS:].tolist()
        rules.require(position <= _WORDS and bool(key[1:].any()), "this is no state of MT19937")
        generator.set_state(("MT19937", key, position, has_gauss & 1, float(packed[-1].view(np.float64))))
        return
    high, low, step_high, step_low, has_half, half = packed.tolist()
    rules.require(step_low % 2 == 1, "this is no state of PCG64")
    generator.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": high << 64 | low, "inc": step_high << 64 | step_low},
        "has_uint32": has_half & 1,
        "uinteger": half % 2**32,
    }


def _permutation(generator: HostGenerator, count: int) -> HostArray:
    """`RandomState` holds the GIL while it shuffles. A `Generator` on the same bits makes the same swaps without."""
    if count < _LONG_SHUFFLE or isinstance(generator, np.random.Generator):
        return generator.permutation(count)
    state: Any = generator.get_state(legacy=False)
    bits = np.random.MT19937(0)
    bits.state = state
    order = np.random.Generator(bits).permutation(count)
    generator.set_state(state | bits.state)
    return order


def _is_start_of_permutation(generator: HostGenerator, drawn: int, count: Any, replace: Any, *p: HostArray) -> bool:
    """That is how `RandomState.choice` draws without replacement."""
    return isinstance(generator, np.random.RandomState) and not (p or replace) and count >= max(drawn, _LONG_SHUFFLE)


def _draw_shapes(shape: HostArray, state: Operand, parameters: list[Operand], *, method: str) -> list[Shape]:
    sizes = rules.shape_vector("shape", shape)
    rules.require(state.shape in ((_PCG_SIZE,), (_TWISTER_SIZE,)), f"a state does not have shape {state.shape}")
    counts = _INDEXING.get(method) or (len(METHODS[method].parameters),)
    rules.require(len(parameters) in counts, f"{method} does not take {len(parameters)} parameters")
    return [sizes, state.shape]


@FAMILY.op(
    "ArrayNumpyRandom",
    "const shape: int64, state: uint64, parameters: T -> values: dtype, next_state: uint64",
    attrs={"method": attrs.string(allowed=(*METHODS, *_INDEXING)), "dtype": attrs.dtype(), "T": attrs.dtype_list()},
    shape=_draw_shapes,
)
def draw(
    xp: Namespace, shape: HostArray, state: Array, parameters: list[Array], *, method: str, dtype: DType
) -> list[Array]:
    """Values from a `method` of NumPy's `Generator` (PCG64) or `RandomState` (MT19937), and its state afterwards."""
    generator = np.random.default_rng(0) if state.shape == (_PCG_SIZE,) else np.random.RandomState(0)
    restore_state(generator, xp.to_host(state))
    given, size = [xp.to_host(parameter)[()] for parameter in parameters], tuple(shape.tolist())
    try:
        if method == "permutation":
            rules.require(size == (int(given[0]),), f"a permutation of {given[0]} does not have shape {size}")
            values = _permutation(generator, size[0])
        elif method == "choice" and _is_start_of_permutation(generator, math.prod(size), *given):
            values = _permutation(generator, int(given[0]))[: math.prod(size)].reshape(size).copy()
        elif method == "choice":
            values = generator.choice(int(given[0]), size, bool(given[1]), *given[2:])
        else:
            options = {} if dtype == METHODS[method].dtype else {"dtype": dtype}
            if any(map(np.ndim, given)):
                values = getattr(generator, method)(*given, size=size, **options)
            else:
                values = xp.draw(generator, method, math.prod(size), *given, **options).reshape(size)
    except (TypeError, AttributeError) as error:
        raise InvalidTypeError(str(error)) from None
    except (ValueError, OverflowError) as error:
        raise InvalidArgumentError(str(error)) from None
    return [xp.asarray(np.asarray(values, dtype)), xp.asarray(pack_state(generator))]
