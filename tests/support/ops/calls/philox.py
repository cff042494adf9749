"""Valid calls of the stateless random ops that take a key and a counter."""

import numpy as np
from hypothesis import strategies as st
from scipy import stats

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import ints
from tests.support.ops.harness import Call, allowed, arrays, shapes

DISTRIBUTIONS = {
    "StatelessRandomUniformV2": stats.uniform(),
    "StatelessRandomNormalV2": stats.norm(),
    "StatelessTruncatedNormalV2": stats.truncnorm(-2, 2),
}
words = st.integers(0, 2**64 - 1) | st.just(2**64 - 1)


@calls_of(*DISTRIBUTIONS, "StatelessRandomUniformIntV2", "StatelessRandomUniformFullIntV2")
def draws_of_a_shape(draw, op):
    dtype, shape = draw(allowed(op, "dtype")), ints(draw, op, "Tshape", draw(shapes()))
    key, *counter = (draw(words) for _ in range(3))
    bounds = []
    if op.name == "StatelessRandomUniformIntV2":
        numbers = st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max)
        bounds = map(dtype.type, sorted(draw(st.sets(numbers, min_size=2, max_size=2))))
    alg = np.int32(draw(st.sampled_from([1, 3])))
    return Call([shape, np.uint64([key]), np.uint64(counter), alg, *bounds], {"dtype": dtype})


@calls_of("StatelessRandomGetKeyCounter")
def seeds(draw, op):
    return Call([draw(arrays(draw(allowed(op, "Tseed")), (2,), -(2**31), 2**31 - 1))])
