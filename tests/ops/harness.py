"""Runs an op's rule and kernel in this process, and keeps the strategies that draw valid calls of each op."""

from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

from teletensor.common import dtypes
from teletensor.common.ops import OPS, find_op
from teletensor.common.ops.binding import bind, convert_attrs
from teletensor.common.specs import spec_of
from teletensor.server.backend import NUMPY


@dataclass
class Call:
    """An array per input (a list of them for a list argument), and attrs."""

    inputs: list
    attrs: dict = field(default_factory=dict)


STRATEGIES = {}


def calls_of(*names):
    """Registers `function(draw, op) -> Call` as the source of valid calls for the named ops."""

    def register(function):
        for name in names:
            assert name not in STRATEGIES, f"{name} has two strategies"
            STRATEGIES[name] = st.composite(function)(OPS[name])
        return function

    return register


def shapes(min_rank=0, max_rank=4, min_size=0, max_size=4):
    return st.lists(st.integers(min_size, max_size), min_size=min_rank, max_size=max_rank).map(tuple)


def allowed(op, attr="T"):
    """A strategy for the dtypes (or strings) that an attr allows."""
    return st.sampled_from([value for value in op.attrs[attr].allowed if value is not dtypes.RESOURCE])


def arrays(dtype, shape, low=-4, high=4):
    """A strategy for arrays with values in [low, high]. One drawn seed fills the array, which keeps tests quick."""
    dtype = np.dtype(dtype)

    def fill(seed):
        random = np.random.default_rng(seed)
        if dtype == dtypes.BOOL:
            return np.asarray(random.random(shape) < 0.5)
        if dtype in dtypes.INTEGERS:
            return random.integers(max(low, 0) if dtype.kind == "u" else low, high, shape, dtype, endpoint=True)
        values = random.uniform(low, high, shape)
        return np.asarray(values + 1j * random.uniform(low, high, shape) if dtype.kind == "c" else values, dtype)

    return st.integers(0, 2**16).map(fill)


class FreshState:
    def generator(self, seed, seed2):
        return np.random.default_rng([seed % 2**64, seed2 % 2**64] if seed or seed2 else None)


def evaluate(name, *inputs, state=None, **attrs):
    """Gives the op's flat outputs, having checked them against what its rule inferred."""
    op = find_op(name)
    groups = [
        list(map(_frozen, given if arg.is_list else [given])) for arg, given in zip(op.inputs, inputs, strict=True)
    ]
    bound = bind(op, [[array.dtype for array in group] for group in groups], convert_attrs(op, attrs))
    flat = [array for group in groups for array in group]
    specs = [spec_of(array.dtype, array.shape, "") for array in flat]
    inferred = bound.infer(specs, {position: flat[position] for position in bound.const_positions}, "")
    with np.errstate(all="ignore"):
        result = bound.kernel(NUMPY, state or FreshState())(*flat)
    outputs = [result] if bound.has_bare_output else list(result)
    for output, spec in zip(outputs, inferred, strict=True):
        assert output.dtype == spec.dtype, f"{name} inferred {spec.dtype}, but gave {output.dtype}"
        assert spec.shape in (None, output.shape), f"{name} inferred {spec.shape}, but gave {output.shape}"
        assert spec.shape is None or all(type(size) is int for size in spec.shape)
        assert isinstance(output, np.ndarray) or output.shape == ()
    return [np.asarray(output) for output in outputs]


def _frozen(value):
    """Makes a kernel that writes to its input fail."""
    array = np.asarray(value).view()
    array.flags.writeable = False
    return array
