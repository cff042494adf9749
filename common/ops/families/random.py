"""Random tensors. Draws are made on the host, so that a seed gives the same values on every kind of device."""

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator

from teletensor.common import dtypes
from teletensor.common.device_arrays import to_host
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attr, Attrs
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.ops.state import KernelState
from teletensor.common.specs import Shape

FAMILY = Family("Random", is_random=True)

Distribution: TypeAlias = Callable[[Namespace, Generator, int, DType], HostArray]

_STATEFUL = "Calls with the same `seed` and `seed2`, not both 0, continue one stream: NumPy's, not TensorFlow's."
_STATELESS = "The two integers in `seed` decide the values, which are NumPy's, not TensorFlow's."
_SHAPE_TYPE = {"T": attrs.dtype(dtypes.INDICES)}
_SEED_TYPE = {"Tseed": attrs.index_dtype(dtypes.INT64)}


def _stateful(name: str, signature: str, summary: str, types: Mapping[str, Attr], **fields: Any) -> None:
    def strand(bound: Attrs) -> Hashable:
        return (name, bound["seed"], bound["seed2"]) if bound["seed"] or bound["seed2"] else None

    seeds = {"seed": attrs.integer(0), "seed2": attrs.integer(0)}
    FAMILY.add(
        name, signature, f"{summary} {_STATEFUL}", attrs={**seeds, **types}, stateful=True, strand=strand, **fields
    )


def generator_of(seed: Array) -> Generator:
    # One number, because NumPy would join a list's 32-bit words, and so confuse [2**32, 0] with [0, 1].
    high, low = to_host(seed).tolist()
    return np.random.default_rng(high % 2**64 << 64 | low % 2**64)


def _drawn_as(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype


def _uniform(xp: Namespace, generator: Generator, count: int, dtype: DType) -> HostArray:
    values: HostArray = xp.draw(generator, "random", count, dtype=_drawn_as(dtype))
    if dtype not in dtypes.HALVES:
        return values
    # Rounding to the nearest would reach 1, so round down to a grid that the dtype holds exactly.
    step = 2 ** -(dtypes.MANTISSA_BITS[dtype] + 1)
    on_grid: HostArray = np.floor(values / step) * step
    return on_grid


def _normal(xp: Namespace, generator: Generator, count: int, dtype: DType) -> HostArray:
    values: HostArray = xp.draw(generator, "standard_normal", count, dtype=_drawn_as(dtype))
    return values


def _truncated_normal(xp: Namespace, generator: Generator, count: int, dtype: DType) -> HostArray:
    values = _normal(xp, generator, count, dtype)
    rejected = np.flatnonzero(np.abs(values) >= 2)
    if rejected.size:
        values[rejected] = _truncated_normal(xp, generator, rejected.size, dtype)
    return values


def _floats(xp: Namespace, distribution: Distribution, generator: Generator, shape: HostArray, dtype: DType) -> Array:
    sizes = shape.tolist()
    return xp.asarray(distribution(xp, generator, math.prod(sizes), dtype).astype(dtype, copy=False).reshape(sizes))


def _integers(xp: Namespace, generator: Generator, shape: HostArray, minval: Array, maxval: Array) -> Array:
    sizes, low, high = tuple(shape.tolist()), int(minval), int(maxval)
    if 0 in sizes:
        return xp.zeros(sizes, dtype=minval.dtype)
    rules.require(low < high, f"minval must be less than maxval, but the range is [{low}, {high})")
    return xp.asarray(generator.integers(low, high, sizes, minval.dtype))


def _given_shape(shape: HostArray, *bounds: Operand) -> Shape:
    for name, bound in zip(("minval", "maxval"), bounds, strict=False):
        rules.require_rank(name, bound, 0)
    return rules.shape_vector("shape", shape)


def stateless_shape(shape: HostArray, seed: Operand, *bounds: Operand) -> Shape:
    rules.require(seed.shape == (2,), f"seed must have shape (2,), but has {seed.shape}")
    return _given_shape(shape, *bounds)


def _add_distribution(name: str, stateless_name: str, distribution: Distribution, summary: str) -> None:
    def draw(xp: Namespace, shape: HostArray, *, seed: int, seed2: int, dtype: DType, state: KernelState) -> Array:
        return _floats(xp, distribution, state.generator(seed, seed2), shape, dtype)

    def draw_stateless(xp: Namespace, shape: HostArray, seed: Array, *, dtype: DType) -> Array:
        return _floats(xp, distribution, generator_of(seed), shape, dtype)

    types = {"dtype": attrs.dtype(dtypes.FLOATS), **_SHAPE_TYPE}
    _stateful(name, "const shape: T -> output: dtype", summary, types, shape=_given_shape, kernel=draw)
    FAMILY.add(
        stateless_name,
        "const shape: T, seed: Tseed -> output: dtype",
        f"{summary} {_STATELESS}",
        attrs={"dtype": attrs.dtype(dtypes.FLOATS, dtypes.FLOAT32), "T": attrs.index_dtype(), **_SEED_TYPE},
        shape=stateless_shape,
        kernel=draw_stateless,
    )


_add_distribution("RandomUniform", "StatelessRandomUniform", _uniform, "Uniform values in `[0, 1)`.")
_add_distribution("RandomStandardNormal", "StatelessRandomNormal", _normal, "Normal values of mean 0 and variance 1.")
_add_distribution(
    "TruncatedNormal",
    "StatelessTruncatedNormal",
    _truncated_normal,
    "Standard normal values, drawn again until they lie within 2 of 0.",
)


def uniform_int(
    xp: Namespace, shape: HostArray, minval: Array, maxval: Array, *, seed: int, seed2: int, state: KernelState
) -> Array:
    return _integers(xp, state.generator(seed, seed2), shape, minval, maxval)


def stateless_uniform_int(xp: Namespace, shape: HostArray, seed: Array, minval: Array, maxval: Array) -> Array:
    return _integers(xp, generator_of(seed), shape, minval, maxval)


_stateful(
    "RandomUniformInt",
    "const shape: T, minval: Tout, maxval: Tout -> output: Tout",
    "Uniform integers in `[minval, maxval)`.",
    {"Tout": attrs.dtype(dtypes.INDICES), **_SHAPE_TYPE},
    shape=_given_shape,
    kernel=uniform_int,
)
FAMILY.add(
    "StatelessRandomUniformInt",
    "const shape: T, seed: Tseed, minval: dtype, maxval: dtype -> output: dtype",
    f"Uniform integers in `[minval, maxval)`. {_STATELESS}",
    attrs={"dtype": attrs.dtype(dtypes.INDICES), **_SHAPE_TYPE, **_SEED_TYPE},
    shape=stateless_shape,
    kernel=stateless_uniform_int,
)


def shuffle(xp: Namespace, value: Array, *, seed: int, seed2: int, state: KernelState) -> Array:
    if value.ndim == 0 or 0 in value.shape:
        return value
    return xp.take(value, xp.asarray(state.generator(seed, seed2).permutation(value.shape[0])), axis=0)


_stateful(
    "RandomShuffle",
    "value: T -> output: T",
    "Permutes a tensor along its first axis.",
    {"T": attrs.dtype()},
    shape=rules.unchanged,
    kernel=shuffle,
)


def _count_at_most(xp: Namespace, rows: Array, values: Array) -> Array:
    """For each value, how many elements of its sorted row are at most that large. Bisects all rows at once."""
    batch, length = rows.shape
    flat, starts = xp.reshape(rows, (-1,)), xp.arange(batch)[:, None] * length
    found = starts
    while length > 1:
        half = length // 2
        found = found + half * (flat[found + half] <= values)
        length -= half
    return found - starts + (flat[found] <= values)


def _multinomial_shape(logits: Operand, num_samples: HostArray) -> Shape:
    rules.require_rank("logits", logits, 2)
    rules.require(logits.shape[1], f"logits must have at least one class, but has shape {logits.shape}")
    count = rules.int_scalar("num_samples", num_samples)
    rules.require(count >= 0, f"num_samples must not be negative, but is {count}")
    return logits.shape[0], count


def multinomial(
    xp: Namespace,
    logits: Array,
    num_samples: HostArray,
    *,
    seed: int,
    seed2: int,
    output_dtype: DType,
    state: KernelState,
) -> Array:
    if logits.dtype != dtypes.FLOAT32:
        logits = xp.astype(logits, dtypes.FLOAT64, copy=False)
    logits = xp.where(xp.isfinite(logits), logits, -math.inf)
    peaks = xp.max(logits, axis=1, keepdims=True)
    weights = xp.exp(logits - xp.where(xp.isfinite(peaks), peaks, 0.0))
    cumulative = xp.cumulative_sum(weights, axis=1, dtype=dtypes.FLOAT64)
    uniform = xp.asarray(state.generator(seed, seed2).random((logits.shape[0], int(num_samples))))
    return xp.astype(_count_at_most(xp, cumulative, uniform * cumulative[:, -1:]), output_dtype, copy=False)


_stateful(
    "Multinomial",
    "logits: T, const num_samples: int32 -> output: output_dtype",
    "Draws `num_samples` classes per row of `[batch, classes]` logits, never one whose logit is not finite; "
    "a row with no finite logit gives `classes`.",
    {"T": attrs.dtype(dtypes.REALS), "output_dtype": attrs.index_dtype(dtypes.INT64)},
    shape=_multinomial_shape,
    kernel=multinomial,
)
