"""Valid calls of the ops behind `linalg`, `fft`, `special` and `random`."""

import numpy as np
from hypothesis import strategies as st

from teletensor.common import dtypes
from teletensor.common.ops.families import fourier, special
from teletensor.common.ops.families.distributions import PARAMETER_COUNTS
from teletensor.common.ops.families.numpy_random import METHODS, pack_state
from teletensor.common.ops.families.statistics import PICKING_METHODS
from tests.support.ops.calls.registry import calls_of
from tests.support.ops.drawing import axes
from tests.support.ops.harness import Call, allowed, arrays, shapes

SEED = np.array([1, 2])


def matrices(draw, op, square=False):
    batch, rows = draw(shapes(max_rank=2, max_size=2)), draw(st.integers(0, 4))
    return draw(arrays(draw(allowed(op)), (*batch, rows, rows if square else draw(st.integers(0, 4))), -1, 1))


def definite(draw, op):
    x = matrices(draw, op, square=True)
    return x @ x.conj().mT + np.eye(x.shape[-1], dtype=x.dtype)


@calls_of("ArrayCholesky")
def cholesky(draw, op):
    return Call([definite(draw, op)])


@calls_of("ArraySolve")
def solve(draw, op):
    matrix = definite(draw, op)
    return Call([matrix, draw(arrays(matrix.dtype, (*matrix.shape[draw(st.sampled_from([0, -2])) : -1], 2)))])


@calls_of("ArraySlogdet", "ArrayEigh", "ArrayEig")
def of_square(draw, op):
    x = matrices(draw, op, square=True)
    return Call([x], {"Tout": (dtypes.complex_of if op.name == "ArrayEig" else dtypes.real_of)(x.dtype)})


@calls_of("ArraySpectrum")
def spectrum(draw, op):
    function = draw(allowed(op, "function"))
    x = matrices(draw, op, square=function != "svdvals")
    dtype = (dtypes.complex_of if function == "eigvals" else dtypes.real_of)(x.dtype)
    return Call([x], {"function": function, "Tout": dtype})


@calls_of("Qr", "ArrayQr", "ArraySvd")
def of_any_matrix(draw, op):
    x = matrices(draw, op)
    out = {"Tout": dtypes.real_of(x.dtype)} if "Tout" in op.attrs else {}
    return Call([x], {"full_matrices": draw(st.booleans()), **out})


@calls_of("ArrayPinv")
def pinv(draw, op):
    return Call([matrices(draw, op), np.float64(1e-5)])


@calls_of("ArrayFft")
def fft(draw, op):
    function, dtype, shape = draw(allowed(op, "function")), draw(allowed(op)), draw(shapes(1, 3, min_size=2))
    x = draw(arrays(dtypes.real_of(dtype) if function in fourier.FROM_REAL else dtype, shape))
    attrs = {"n": draw(st.integers(0, 7)), "axis": draw(axes(x.ndim)), "norm": draw(allowed(op, "norm"))}
    return Call([x], {"function": function, "Tout": fourier.result_dtype(function, x.dtype), **attrs})


# Fixed whole numbers for the leading arguments of functions that are undefined or not smooth on all of (0, 1).
COUNTS = {
    **dict.fromkeys(["bdtr", "bdtrc", "bdtri", "nbdtr", "nbdtrc", "nbdtri", "lpmv"], (1, 3)),
    **dict.fromkeys(["expn", "pdtr", "pdtrc", "pdtri", "polygamma", "yn", "zeta"], (2,)),
}


@calls_of(*special.OP_TYPES.values())
def special_function(draw, op):
    function, dtype, shape = draw(allowed(op, "function")), draw(allowed(op)), draw(shapes(max_rank=2))
    dtype = dtype if function in special.TAKE_COMPLEX else dtypes.real_of(dtype)
    inputs = [draw(arrays(dtype, shape[cut:], 0.1, 0.9)) for cut in range(len(op.inputs))]
    counts = [np.array(count, dtype) for count in COUNTS.get(function, ())]
    return Call(counts + inputs[len(counts) :], {"function": function})


@calls_of("ArrayMedian", "ArrayQuantile")
def order_statistic(draw, op):
    x = draw(arrays(draw(allowed(op)), draw(shapes(1, 3, min_size=1))))
    attrs = {"axis": draw(axes(x.ndim)), "skip_nan": draw(st.booleans())}
    if op.name == "ArrayMedian":
        return Call([x], attrs)
    method = draw(allowed(op, "method") if x.dtype in dtypes.FLOATS else st.sampled_from(PICKING_METHODS))
    return Call([x, draw(arrays("float64", draw(shapes(max_rank=1)), 0, 1))], {"method": method, **attrs})


@calls_of("ArrayBincount")
def bincount(draw, op):
    x = draw(arrays("int64", draw(shapes(1, 1)), 0, 4))
    return Call([x, draw(arrays(draw(allowed(op)), draw(st.sampled_from([(), x.shape])))), np.int64(5)])


@calls_of("ArrayConvolve")
def convolve(draw, op):
    dtype = draw(allowed(op))
    return Call([draw(arrays(dtype, draw(shapes(1, 1, 1, 6)))) for _ in "xy"], {"mode": draw(allowed(op, "mode"))})


@calls_of("ArrayRandom")
def sample(draw, op):
    name, shape = draw(allowed(op, "distribution")), draw(shapes())
    parameters = [draw(arrays("float64", shape[1:], 0.1, 0.9)) for _ in range(PARAMETER_COUNTS[name])]
    attrs = {"distribution": name, "dtype": draw(allowed(op, "dtype"))}
    return Call([np.array(shape, np.int64), SEED, parameters], attrs)


@calls_of("ArrayRandomIntegers")
def integers(draw, op):
    shape = draw(shapes())
    bounds = np.zeros(shape[1:], draw(allowed(op, "Tlow"))), np.ones((), draw(allowed(op, "Thigh")))
    attrs = {"endpoint": draw(st.booleans()), "dtype": draw(allowed(op, "dtype"))}
    return Call([np.array(shape, np.int64), SEED, *bounds], attrs)


@calls_of("ArrayRandomChoice")
def choice(draw, op):
    p = draw(st.sampled_from([[], [np.full(16, 1 / 16, draw(allowed(op)))]]))
    return Call([np.array(draw(shapes(max_rank=2)), np.int64), SEED, np.int64(16), p], {"replace": draw(st.booleans())})


@calls_of("ArrayNumpyRandom")
def numpy_random(draw, op):
    state = pack_state(draw(st.sampled_from([np.random.default_rng, np.random.RandomState]))(1))
    method = draw(st.sampled_from(["beta", "normal", "random", "weibull"]))
    parameters = [draw(arrays("float64", (), 0.1, 0.9)) for _ in METHODS[method].parameters]
    return Call([np.array(draw(shapes()), np.int64), state, parameters], {"method": method, "dtype": "float64"})
