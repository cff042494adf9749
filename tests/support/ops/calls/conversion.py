"""Valid calls of casts and the ops that take complex numbers apart."""

from hypothesis import strategies as st

from tests.support.ops.calls.registry import calls_of
from tests.support.ops.harness import Call, allowed, arrays, shapes
from tests.support.ops.operands import elementwise_call

calls_of("Conj")(elementwise_call)


@calls_of("Cast")
def casts(draw, op):
    x = draw(arrays(draw(allowed(op, "SrcT")), draw(shapes())))
    return Call([x], {"DstT": draw(allowed(op, "DstT")), "Truncate": draw(st.booleans())})


@calls_of("Complex", "Real", "Imag", "ComplexAbs")
def parts(draw, op):
    return Call(elementwise_call(draw, op).inputs, {"Tout": draw(allowed(op, "Tout"))})


@calls_of("Bitcast")
def bitcasts(draw, op):
    source, target = draw(allowed(op)), draw(allowed(op, "type"))
    parts = (target.itemsize // source.itemsize,) * (target.itemsize > source.itemsize)
    return Call([draw(arrays(source, draw(shapes(max_rank=3)) + parts))], {"type": target})
