"""Strategies for the inputs of ops that broadcast."""

from hypothesis import strategies as st

from tests.support.ops.harness import Call, allowed, arrays, shapes


@st.composite
def broadcastable_shapes(draw, count, max_rank=4):
    full = draw(shapes(max_rank=max_rank))
    tails = [full[draw(st.integers(0, len(full))) :] for _ in range(count)]
    return [tuple(draw(st.sampled_from([size, size, 1])) for size in tail) for tail in tails]


def elementwise_call(draw, op):
    """A call with inputs that broadcast, for an op whose inputs all have the dtype `T` or a fixed one."""
    dtype = draw(allowed(op)) if "T" in op.attrs else None
    pairs = zip(op.inputs, draw(broadcastable_shapes(len(op.inputs))), strict=True)
    return Call([draw(arrays(dtype if arg.dtype is None else arg.dtype, shape)) for arg, shape in pairs])
