"""Every op's first and second derivatives, against finite differences, on the calls that `ops.calls` draws."""

import dataclasses

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import teletensor as tt
from teletensor.common import errors
from teletensor.common.dtypes import COMPLEX128, FLOAT64, INEXACT, RESOURCE
from teletensor.common.ops import OPS
from teletensor.common.ops.gradients import Unknown
from tests.support.finite_differences import check, noise_like
from tests.support.ops.calls import SOURCES
from tests.support.ops.harness import Call, Resource, arrays, evaluate, variable_of
from tests.support.sweeps import slow_except

pytestmark = pytest.mark.one_worker

WITHOUT_GRADIENT = {
    # What is drawn does not tell how it depends on the input.
    "ArrayNumpyRandom",
    "ArrayRandom",
    "RandomShuffle",
    # The gradient would need a value that is gone after the update.
    "InitializeVariable",
    "ResourceApplyAdam",
    "ResourceApplyMomentum",
    "ResourceScatterDiv",
    "ResourceScatterMax",
    "ResourceScatterMin",
    "ResourceScatterMul",
    # Bits are not a smooth function of a number.
    "Bitcast",
    # TensorFlow's optimiser makes these after gradients are taken.
    "_FusedConv2D",
    "_FusedMatMul",
    "_UnaryOpsComposition",
}
READS = {"ReadVariable", "ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
# StopGradient's purpose is to differ from the true derivative. ArrayMixedMatMul has no double precision, so
# test_bfloat16.py checks it.
WALKED = sorted(
    {op.name for op in OPS.values() if op.maps_inexact} - WITHOUT_GRADIENT - {"StopGradient", "ArrayMixedMatMul"}
    | READS
)
QUICK = {"Conv2D", "MatMul", "Max", "Maximum", "RealDiv"}

# Functions that take or give only integers.
WHOLE = {"argmax", "argmin", "count_nonzero", "gcd", "lcm"}
# SciPy has no complex trigamma function, which their first or second derivative needs.
ONLY_REAL = {"gamma", "loggamma", "psi"}
# Their vectors are determined only up to a phase.
UP_TO_PHASE = {"ArrayEig", "ArrayEigh", "ArraySvd"}

# For each dtype: how many calls of an op or function are checked, not counting empty ones, and out of how many drawn.
CHECKS, FUNCTION_CHECKS, DRAWS_PER_CHECK = 3, 2, 6


def test_the_ops_without_a_gradient_are_the_known_ones():
    assert {op.name for op in OPS.values() if op.maps_inexact and op.grad is None} == WITHOUT_GRADIENT


@pytest.mark.parametrize("name", slow_except(WALKED, QUICK))
def test_derivatives_agree_with_finite_differences(session, name):
    op, random = OPS[name], np.random.default_rng(0)
    for function in op.attrs["function"].allowed if "function" in op.attrs else [None]:
        if function not in WHOLE and not str(function).startswith("bitwise") and known_inputs(op, function):
            counts = [count_checks(session, op, function, dtype, random) for dtype in dtypes_of(op, function)]
            # Which of its op's dtypes a function takes is not declared.
            assert (any if function else all)(counts), f"no call of {function or name} was smooth and had elements"


def count_checks(session, op, function, dtype, random):
    wanted, count = FUNCTION_CHECKS if function else CHECKS, 0
    for call in draw_calls(op, function, dtype, wanted * DRAWS_PER_CHECK):
        case = Case(op, call, dtype, random)
        if case.is_defined() or case.take_magnitudes().is_defined():
            try:
                count += case.check(session, random, tracks_all=count % 2 == 0)
            except Exception as error:
                error.add_note(f"{op.name} of {case.values} with {case.attrs}")
                raise
        if count == wanted:
            break
    return count


def known_inputs(op, function):
    partials = op.partials({"function": function, "T": FLOAT64})
    inexact = [arg for arg in op.inputs if arg.dtype in {RESOURCE, FLOAT64} or arg.type_attr in inexact_attrs(op)]
    return [arg for arg in inexact if not isinstance(partials.get(arg.name), Unknown)]


def inexact_attrs(op):
    types = {name: attr for name, attr in op.attrs.items() if attr.kind == "type"}
    return {name: attr for name, attr in types.items() if {FLOAT64, COMPLEX128} & set(attr.allowed)}


def dtypes_of(op, function):
    first, *_ = inexact_attrs(op).values()
    return [dtype for dtype in (FLOAT64, COMPLEX128)[: 1 if function in ONLY_REAL else 2] if dtype in first.allowed]


@st.composite
def elementwise_calls(draw, op):
    """The strategy in `ops.calls` draws integers, since only those suit every function."""
    (function,), (dtype,) = op.attrs["function"].allowed, op.attrs[op.inputs[0].type_attr].allowed
    bound = 4 if function == "acosh" or len(op.inputs) == 2 else 0.9
    shapes = st.sampled_from([(2, 3), (3,), (2, 1), ()])
    inputs = [draw(arrays(dtype, draw(shapes), -bound, bound)) for _ in op.inputs]
    return Call(inputs, {"function": function, "Tout": dtype})


def draw_calls(op, function, dtype, count):
    """Narrows the op to one function and one input dtype, and its other inexact dtypes to double precision."""
    narrowed, choices = dict(op.attrs), (dtype,)
    for name, attr in inexact_attrs(op).items():
        narrowed[name] = dataclasses.replace(attr, allowed=tuple(each for each in choices if each in attr.allowed))
        choices = (FLOAT64, COMPLEX128)
    if function:
        narrowed["function"] = dataclasses.replace(op.attrs["function"], allowed=(function,))
    source = elementwise_calls if op.name in ("ArrayUnary", "ArrayBinary") else SOURCES[op.name]
    calls = []

    @settings(max_examples=count, phases=[Phase.generate])
    @given(source(dataclasses.replace(op, attrs=narrowed)))
    def collect(call):
        calls.append(call)

    collect()
    return reversed(calls)  # The first are the simplest.


class Case:
    """A call in double precision. Its inputs are flat, and `varying` are the positions to differentiate by."""

    def __init__(self, op, call, dtype, random):
        self.op, self.attrs, self.args, self.values, self.varying = op, dict(call.attrs), [], [], []
        known = known_inputs(op, call.attrs.get("function"))
        for arg, group in zip(op.inputs, call.inputs, strict=True):
            for item in group if arg.is_list else [group]:
                value = np.asarray(item.make().value if isinstance(item, Resource) else item)
                if arg in known:
                    value = value.astype(np.result_type(value, FLOAT64) if value.dtype in INEXACT else dtype)
                    value += 0.01 * noise_like(random, value)  # Away from ties and whole numbers.
                    self.varying.append(len(self.values))
                self.args.append(arg)
                self.values.append(value)
        if op.name in READS:
            self.attrs["dtype"] = self.values[0].dtype

    def take_magnitudes(self):
        """Moves real inputs to where roots and logarithms are defined."""
        for at in self.varying:
            self.values[at] = np.asarray(abs(self.values[at]), self.values[at].dtype)
        return self

    def is_defined(self):
        """Whether the call has inexact results, all of which are numbers that the inputs determine."""
        pairs = zip(self.args, self.values, strict=True)
        inputs = self.grouped([variable_of(x) if arg.dtype is RESOURCE else x for arg, x in pairs])
        try:
            outputs = evaluate(self.op.name, *inputs, **self.attrs) if self.op.outputs else self.values[:1]
        except errors.Error:
            return False
        self.outputs = [y for y in outputs if y.dtype in INEXACT]
        has_arbitrary_basis = self.attrs.get("full_matrices") and np.ptp(self.values[0].shape[-2:]) > 1
        return self.outputs and not has_arbitrary_basis and not any(np.isnan(y).any() for y in self.outputs)

    def grouped(self, flat):
        groups = ([x for x, owner in zip(flat, self.args, strict=True) if owner is arg] for arg in self.op.inputs)
        return [group if arg.is_list else group[0] for arg, group in zip(self.op.inputs, groups, strict=True)]

    def check(self, session, random, tracks_all):
        """Inputs that are not tracked stay on the host. Gives whether the check had anything to tell."""
        tracked = self.varying if tracks_all else [random.choice(self.varying)]
        variable = tt.Variable(self.values[0]) if self.args[0].dtype is RESOURCE else None
        weights = [noise_like(random, y) for y in self.outputs]

        def loss(xs):
            flat = [dict(zip(tracked, xs, strict=True)).get(at, x) for at, x in enumerate(self.values)]
            if variable is not None:
                flat[0] = variable.assign(flat[0])
            outputs = session.execute(self.op.name, *self.grouped(flat), **self.attrs) or [variable]
            return sum(map(self.score, [y for y in outputs if y.dtype in INEXACT], self.outputs, weights))

        has_elements = any(y.size for y in self.outputs) and any(self.values[at].size for at in tracked)
        return check(session, loss, [self.values[at] for at in tracked], random) and has_elements

    def score(self, y, expected, weights):
        """Not linear, so that the second derivative also passes through the gradient's dependence on `g`."""
        if not (is_moderate := abs(expected) < 1e6).all():  # The maximum of nothing is not.
            y = tt.array_api.where(is_moderate, y, 0)
        if self.op.name in UP_TO_PHASE or self.attrs.get("full_matrices"):
            y = y * y.conj()
        return (y * (weights + y * (weights / (1 + abs(expected))))).real.sum()
