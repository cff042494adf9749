"""Valid calls of losses and softmax."""

from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes

DENSE, SPARSE = "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"


@calls_of("Softmax", "LogSoftmax", "L2Loss")
def one_tensor(draw, op):
    return Call([draw(arrays(draw(allowed(op)), draw(shapes(0 if op.name == "L2Loss" else 1))))])


@calls_of(DENSE)
def dense_labels(draw, op):
    dtype, shape = draw(allowed(op)), draw(shapes(2, 2))
    pair = draw(st.permutations([shape, draw(st.sampled_from([shape, shape[1:], (shape[0], 1), ()]))]))
    return Call([draw(arrays(dtype, pair[0])), draw(arrays(dtype, pair[1], 0, 1))])


@calls_of(SPARSE)
def sparse_labels(draw, op):
    batch, classes = draw(st.integers(0, 4)), draw(st.integers(1, 4))
    labels = draw(arrays(draw(allowed(op, "Tlabels")), (batch,), 0, classes - 1))
    return Call([draw(arrays(draw(allowed(op)), (batch, classes))), labels])
