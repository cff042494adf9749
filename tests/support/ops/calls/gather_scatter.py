"""Valid calls of gathers and scatters."""

import numpy as np
from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import either_sign, ints, tensor
from tests.support.ops.harness import Call, allowed, arrays, shapes


@calls_of("GatherV2")
def gathers(draw, op):
    batch, before, picks, after = (draw(shapes(max_rank=2, min_size=low, max_size=3)) for low in (1, 1, 0, 0))
    size = draw(st.integers(1, 4))
    params = tensor(draw, op, (*batch, *before, size, *after), "Tparams")
    indices = draw(arrays(draw(allowed(op, "Tindices")), batch + picks, 0, size - 1))
    (axis,) = either_sign(draw, [len(batch + before)], params.ndim)
    batch_dims = draw(st.sampled_from([len(batch), -len(picks) or len(batch)]))
    return Call([params, indices, ints(draw, op, "Taxis", axis)], {"batch_dims": batch_dims})


@calls_of("GatherNd", "ScatterNd", "TensorScatterAdd", "TensorScatterUpdate")
def coordinates(draw, op):
    is_gather, policy = op.name == "GatherNd", draw(allowed(op, "bad_indices_policy"))
    indexed, inner = draw(shapes(1, 3, min_size=1)), draw(shapes(max_rank=2))
    outer, dtype = draw(shapes(0 if is_gather else 1, 2)), draw(allowed(op, "Tindices"))
    slack = int(policy == "IGNORE")
    indices = np.stack([draw(arrays(dtype, outer, -slack, size - 1 + slack)) for size in indexed], axis=-1)
    target = tensor(draw, op, indexed + inner, "Tparams" if is_gather else "T")
    updates = draw(arrays(target.dtype, outer + inner))
    inputs = {"GatherNd": [target, indices], "ScatterNd": [indices, updates, np.array(target.shape, dtype)]}
    return Call(inputs.get(op.name, [target, indices, updates]), {"bad_indices_policy": policy})


@calls_of("InvertPermutation")
def permutations(draw, op):
    return Call([ints(draw, op, "T", draw(st.permutations(range(draw(st.integers(0, 5))))))])
