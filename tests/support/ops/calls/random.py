"""Valid calls of random ops."""

import numpy as np
from hypothesis import strategies as st
from scipy import stats

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes

DISTRIBUTIONS = {
    "RandomUniform": stats.uniform(),
    "StatelessRandomUniform": stats.uniform(),
    "RandomStandardNormal": stats.norm(),
    "StatelessRandomNormal": stats.norm(),
    "TruncatedNormal": stats.truncnorm(-2, 2),
    "StatelessTruncatedNormal": stats.truncnorm(-2, 2),
}
INTEGER_OPS = ["RandomUniformInt", "StatelessRandomUniformInt"]
seeds = st.fixed_dictionaries({"seed": st.integers(-(2**63), 2**63 - 1), "seed2": st.integers(0, 2)})


@calls_of(*DISTRIBUTIONS, *INTEGER_OPS)
def draws_of_a_shape(draw, op):
    inputs, attrs = [np.array(draw(shapes()), draw(allowed(op)))], draw(seeds) if op.stateful else {}
    if not op.stateful:
        inputs.append(draw(arrays(draw(allowed(op, "Tseed")), (2,))))
    dtype = draw(allowed(op, op.outputs[0].type_attr))
    if op.name in INTEGER_OPS:
        return Call([*inputs, draw(arrays(dtype, (), -4, 0)), draw(arrays(dtype, (), 1, 4))], attrs)
    return Call(inputs, attrs | {"dtype": dtype})


@calls_of("RandomShuffle")
def shuffles(draw, op):
    return Call([draw(arrays(draw(allowed(op)), draw(shapes())))], draw(seeds))


@calls_of("Multinomial")
def multinomials(draw, op):
    logits = draw(arrays(draw(allowed(op)), (draw(st.integers(0, 3)), draw(st.integers(1, 5)))))
    attrs = draw(seeds) | {"output_dtype": draw(allowed(op, "output_dtype"))}
    return Call([logits, np.int32(draw(st.integers(0, 4)))], attrs)
