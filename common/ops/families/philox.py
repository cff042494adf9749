"""Random tensors as a function of a key and a counter, with TensorFlow's values. Keras uses only these.

Philox 4x32-10 maps each 128-bit counter to four 32-bit words, so any part of a stream can be made without the rest.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from teletensor.common import dtypes
from teletensor.common.device_arrays import to_host
from teletensor.common.dtypes import DType, HostArray
from teletensor.common.ops import attrs, rules
from teletensor.common.ops.attrs import Attr
from teletensor.common.ops.registry import Array, Family, Kernel, Namespace, Operand
from teletensor.common.specs import Shape

FAMILY = Family("Random", is_random=True)

_MULTIPLIERS = np.array([[0xD2511F53], [0xCD9E8D57]], np.uint64)
_KEY_STEPS = np.array([[0x9E3779B9], [0xBB67AE85]], np.uint64)
_ROUNDS = np.arange(10, dtype=np.uint64).reshape(-1, 1, 1)
_LOW_WORD = 2**32 - 1
_SEEDING_KEY = 0x02461E29_3EC8F720
_PHILOX, _ANY_ALGORITHM = 1, 3
# Reserved for each value's retries, so that no value depends on how often earlier ones were rejected.
_WORDS_PER_TRUNCATED_VALUE = 256
_GROUPS_AT_ONCE = 2**13  # All ten rounds then stay in cache.


class _Stream(NamedTuple):
    key: int
    low: int
    high: int

    def words(self, offsets: HostArray) -> HostArray:
        """A row of four words for each of these offsets from the stream's counter."""
        low = offsets + np.uint64(self.low)
        counter = np.stack([low, (low < offsets) + np.uint64(self.high)])
        even, odd = counter & _LOW_WORD, counter >> 32
        halves = np.array([[self.key & _LOW_WORD], [self.key >> 32]], np.uint64)
        for key in (halves + _ROUNDS * _KEY_STEPS) & _LOW_WORD:
            product = (even * _MULTIPLIERS)[::-1]
            even, odd = (product >> 32) ^ odd ^ key, product & _LOW_WORD
        return np.stack([even[0], odd[0], even[1], odd[1]], axis=-1, dtype=np.uint32, casting="unsafe")


# Returns a row for each group number: four values, or two of a 64-bit dtype.
Distribution: TypeAlias = Callable[[_Stream, HostArray, DType], HostArray]


def _group_size(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 4


def _bits(stream: _Stream, groups: HostArray, dtype: DType) -> HostArray:
    return stream.words(groups).view(dtype)


def _uniform(stream: _Stream, groups: HostArray, dtype: DType) -> HostArray:
    """Random bits become the mantissa of a number in [1, 2)."""
    bits, unsigned, one = stream.words(groups), f"u{dtype.itemsize}", np.ones((), dtype)
    if dtype == dtypes.FLOAT64:
        bits = bits[:, ::2].astype(unsigned) << 32 | bits[:, 1::2]
    mantissas = bits.astype(unsigned, copy=False) & (2 ** dtypes.MANTISSA_BITS[dtype] - 1)
    values: HostArray = (mantissas | one.view(unsigned)).view(dtype) - one
    return values


def _normal(stream: _Stream, groups: HostArray, dtype: DType) -> HostArray:
    """The Box-Muller transform, in 32 bits or more."""
    uniform = _uniform(stream, groups, dtypes.FLOAT32 if dtype in dtypes.HALVES else dtype)
    radius, angle = np.sqrt(-2 * np.log(np.maximum(uniform[:, ::2], 1e-7))), 2 * math.pi * uniform[:, 1::2]
    uniform[:, ::2], uniform[:, 1::2] = radius * np.sin(angle), radius * np.cos(angle)
    return uniform


def _truncated_normal(stream: _Stream, groups: HostArray, dtype: DType, attempts: int = 2) -> HostArray:
    size = _group_size(dtype)
    offsets = groups[:, None] * (size * _WORDS_PER_TRUNCATED_VALUE // 4) + np.arange(attempts, dtype=np.uint64)
    drawn = _normal(stream, offsets.ravel(), dtype).reshape(len(groups), -1)
    is_rejected = np.abs(drawn) >= 2
    values = np.take_along_axis(drawn, np.argsort(is_rejected, axis=1, stable=True)[:, :size], axis=1)
    if (is_short := (~is_rejected).sum(axis=1) < size).any():
        values[is_short] = _truncated_normal(stream, groups[is_short], dtype, 2 * attempts)
    return values


def _draw(
    xp: Namespace, distribution: Distribution, shape: HostArray, key: Array, counter: Array, alg: Array, dtype: DType
) -> HostArray:
    rules.require(int(alg) in (_PHILOX, _ANY_ALGORITHM), f"alg must be 1 (Philox) or 3 (any), but is {int(alg)}")
    key, counter = to_host(key), to_host(counter)
    stream = _Stream(int(key[0]), int(counter[0]), int(counter[1]))
    count, size = math.prod(shape.tolist()), _group_size(dtype)
    values = np.empty((-(-count // size), size), dtype)

    def fill(number: int) -> None:
        first = number * _GROUPS_AT_ONCE
        part = values[first : first + _GROUPS_AT_ONCE]
        part[...] = distribution(stream, np.arange(first, first + len(part), dtype=np.uint64), dtype)

    xp.in_parallel(fill, -(-len(values) // _GROUPS_AT_ONCE))
    return values.reshape(-1)[:count].reshape(shape.tolist())


def _drawn_shape(shape: HostArray, key: Operand, counter: Operand, *scalars: Operand) -> Shape:
    rules.require(key.shape == (1,), f"key must have shape (1,), but has {key.shape}")
    rules.require(counter.ndim == 1 and counter.size >= 2, f"counter must have shape (2,), but has {counter.shape}")
    for name, scalar in zip(("alg", "minval", "maxval"), scalars, strict=False):
        rules.require_rank(name, scalar, 0)
    return rules.shape_vector("shape", shape)


def _kernel_of(distribution: Distribution) -> Kernel:
    def kernel(xp: Namespace, shape: HostArray, key: Array, counter: Array, alg: Array, *, dtype: DType) -> Array:
        return xp.asarray(_draw(xp, distribution, shape, key, counter, alg, dtype))

    return kernel


def uniform_int(
    xp: Namespace, shape: HostArray, key: Array, counter: Array, alg: Array, minval: Array, maxval: Array
) -> Array:
    low, high, width = int(minval), int(maxval), minval.dtype.itemsize
    values = _draw(xp, _bits, shape, key, counter, alg, np.dtype(f"u{width}"))
    if values.size:
        rules.require(low < high, f"minval must be less than maxval, but the range is [{low}, {high})")
        values %= high - low
        values += low % 256**width
    return xp.asarray(values.view(minval.dtype))


def _add(name: str, summary: str, dtype: Attr, kernel: Kernel, bounds: str = "") -> None:
    FAMILY.add(
        name,
        f"const shape: Tshape, key: uint64, counter: uint64, alg: int32{bounds} -> output: dtype",
        f"{summary} `key` and `counter` decide the values, which are TensorFlow's. `alg` is 1 or 3, both Philox.",
        attrs={"dtype": dtype, "Tshape": attrs.index_dtype()},
        shape=_drawn_shape,
        kernel=kernel,
    )


_FLOAT = attrs.dtype(dtypes.FLOATS, dtypes.FLOAT32)
_WIDE = (*dtypes.INDICES, dtypes.UINT32, dtypes.UINT64)
_add("StatelessRandomUniformV2", "Uniform values in `[0, 1)`.", _FLOAT, _kernel_of(_uniform))
_add("StatelessRandomNormalV2", "Normal values of mean 0 and variance 1.", _FLOAT, _kernel_of(_normal))
_add("StatelessTruncatedNormalV2", "Standard normal values within 2 of 0.", _FLOAT, _kernel_of(_truncated_normal))
_add("StatelessRandomUniformFullIntV2", "Random bits.", attrs.dtype(_WIDE, dtypes.UINT64), _kernel_of(_bits))
_add(
    "StatelessRandomUniformIntV2",
    "Uniform integers in `[minval, maxval)`.",
    attrs.dtype(_WIDE),
    uniform_int,
    ", minval: dtype, maxval: dtype",
)


def _key_and_counter_shapes(seed: Operand) -> list[Shape]:
    rules.require(seed.shape == (2,), f"seed must have shape (2,), but has {seed.shape}")
    return [(1,), (2,)]


@FAMILY.op(
    "StatelessRandomGetKeyCounter",
    "seed: Tseed -> key: uint64, counter: uint64",
    attrs={"Tseed": attrs.index_dtype(dtypes.INT64)},
    shape=_key_and_counter_shapes,
)
def key_and_counter(xp: Namespace, seed: Array) -> list[Array]:
    """Scrambles two integers into the `key` and `counter` of the random ops whose names end in `V2`."""
    seed = to_host(seed)
    stream = _Stream(_SEEDING_KEY, int(seed[0]) % 2**64, int(seed[1]) % 2**64)
    ((key, high),) = _bits(stream, np.zeros(1, np.uint64), dtypes.UINT64)
    return [xp.asarray([key], dtype=dtypes.UINT64), xp.asarray([0, high], dtype=dtypes.UINT64)]
