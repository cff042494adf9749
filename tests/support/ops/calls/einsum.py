"""Valid calls of Einsum."""

from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes
from tests.support.ops.operands import broadcastable_shapes


@calls_of("Einsum")
def contractions(draw, op):
    dtype = draw(allowed(op))
    sizes = dict(zip("ijkL", draw(shapes(4, 4, min_size=1) | shapes(4, 4)), strict=True))
    terms, inputs = [], []
    for batch in draw(broadcastable_shapes(draw(st.sampled_from([2, 1])), max_rank=2)):
        labels = draw(st.lists(st.sampled_from(list(sizes)), max_size=3))
        if batch:
            labels.insert(draw(st.integers(0, len(labels))), "...")
        terms.append("".join(labels))
        shape = tuple(size for label in labels for size in (batch if label == "..." else [sizes[label]]))
        inputs.append(draw(arrays(dtype, shape)))
    left = ",".join(terms)
    kept = [label for label in sizes if label in left and draw(st.booleans())] + ["..."] * ("..." in left)
    return Call([inputs], {"equation": f"{left}->{''.join(draw(st.permutations(kept)))}"})
