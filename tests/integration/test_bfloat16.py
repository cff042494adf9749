"""bfloat16 promotes as float16 does, and products of either are rounded once without a wide copy of the weights."""

import itertools
import tracemalloc

import numpy as np
import pytest

import teletensor as tt
from teletensor import array_api as xp
from teletensor.common import dtypes
from teletensor.common.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.support.comparing import lines
from tests.support.helpers import assert_same
from tests.support.ops.harness import evaluate

KEEPING = lines("""
    b * 0.5 ; 2 - b ; b ** 2 ; 2.0 ** b ; b / 3 ; b // 0.5 ; b % 1.5 ; b * True ; b + np.int8(1) ; b * (b > 1)
    b @ b ; b @ b.T ; b[0] @ b ; b[None] @ b ; np.dot(b, b) ; np.einsum("ij,kj->ik", b, b) ; np.einsum("ij,kj->", b, b)
    xp.where(b > 1, b, -np.inf) ; np.maximum(b, 0.5) ; b.clip(0.5, 2) ; np.degrees(b) ; np.arctan2(b, 0.5) ; b.round(1)
    b.sum() ; b.mean(0) ; b.std() ; b.max(1) ; b.cumsum() ; np.linalg.norm(b) ; xp.special.softmax(b, 0)
    xp.special.logsumexp(b) ; np.nan_to_num(b) ; b.copy().__imul__(0.5) ; b.copy().__iadd__(np.ones(2, "float16"))
    np.add(b, 0.5, casting="unsafe") ; np.add(b.astype(float), 1, dtype=b.dtype) ; np.hypot.reduce(b) ; np.ldexp(b, 2)
    np.linalg.inv(b) ; np.linalg.det(b) ; tt.grad(lambda b: (np.tanh(b @ b * 0.125) ** 3).mean())(b)
""")


@pytest.mark.parametrize("traced", [False, True])
def test_bfloat16_is_kept(session, traced):
    results = eval(f"lambda b: [{', '.join(KEEPING)}]", {"np": np, "xp": xp, "tt": tt})
    values = np.array([[0.5, 1], [2, 3]])
    found = (tt.function(results) if traced else results)(session.put(values.astype(BFLOAT16)))
    for expression, result, exact in zip(KEEPING, found, results(session.put(values)), strict=True):
        assert result.dtype == BFLOAT16, expression
        np.testing.assert_allclose(result.numpy().astype(float), exact.numpy(), 0.03, 1e-3, err_msg=expression)


def test_other_dtypes_widen_it_as_they_widen_float16(session):
    b, h = (session.put(np.ones(2, dtype)) for dtype in dtypes.HALVES)
    for other in (0.5, 2, 1j, *(np.ones(2, dtype) for dtype in dtypes.ALL if dtype not in dtypes.HALVES)):
        expected = BFLOAT16 if (h * other).dtype == FLOAT16 else (h * other).dtype
        assert {(b * other).dtype, xp.where(b > 0, b, other).dtype, np.result_type(b, other)} == {expected}
    assert {(b * h).dtype, (h @ b).dtype, xp.concat([b, h]).dtype} == {FLOAT32}
    assert not xp.can_cast(b, FLOAT16)
    with pytest.raises(TypeError, match="complex64 result"):
        b *= 1j


@pytest.mark.parametrize("dtype", dtypes.HALVES)
def test_large_products_are_rounded_once(dtype):
    random = np.random.default_rng(0)
    large = random.integers(-4, 5, (2, 700, 400)).astype(dtype)  # The sums are exact in float32, but not in 16 bits.
    for weights, batch in itertools.product([large[0], large[0].T, large[0, ::-1, ::2], large], [None, (3,), (2, 3)]):
        rows, columns = weights.shape[-2:]
        left, right = (random.integers(-4, 5, (*(batch or ()), size)).astype(dtype) for size in (rows, columns))
        for x, y in (left, weights), (weights, right.mT if batch else right):
            (product,) = evaluate("ArrayMatMul", x, y)
            np.testing.assert_array_equal(product, (x.astype(float) @ y.astype(float)).astype(dtype), strict=True)
            x, y = (each if each is weights else each.astype(FLOAT32) for each in (x, y))
            np.testing.assert_array_equal(evaluate("ArrayMixedMatMul", x, y)[0], x.astype(float) @ y.astype(float))


@pytest.mark.parametrize(
    ("name", "attrs"), [("MatMul", {"transpose_b": True}), ("MatMul", {}), ("Einsum", {"equation": "bi,oi->bo"})]
)
def test_weights_are_never_widened_whole(numpy_only, name, attrs):
    inputs = [np.ones((2, 2000), BFLOAT16), np.ones((2000, 2000), BFLOAT16)]
    tracemalloc.start()
    try:
        evaluate(name, *[inputs] if name == "Einsum" else inputs, **attrs)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < inputs[1].nbytes / 4


@pytest.mark.current_workers
@pytest.mark.parametrize(("dtype", "traced"), list(itertools.product([BFLOAT16, FLOAT32], [False, True])))
def test_a_linear_layer_and_its_gradient_cast_no_weights(session, dtype, traced):
    def layer(x, weights):
        return x @ weights.T, tt.grad(lambda x: (x @ weights.T).sum())(x)

    x, weights = session.put(np.ones((1, 300), dtype)), session.put(np.ones((5, 300), BFLOAT16))
    with session.profile() as profile:
        product, gradient = (tt.function(layer) if traced else layer)(x, weights)
    assert_same(product, np.full((1, 5), 300, dtype))
    assert_same(gradient, np.full((1, 300), 5, dtype))
    op_types = {total.op_type for total in profile.ops}
    assert op_types & {"Cast", "MatMul", "ArrayMixedMatMul"} == {"MatMul" if dtype == BFLOAT16 else "ArrayMixedMatMul"}


def test_weights_get_a_gradient_of_their_own_dtype(session):
    x = session.put(np.float32([[1, 2], [3, 4]]))
    assert_same(tt.grad(lambda w: (x @ w.T).sum())(np.ones((3, 2), BFLOAT16)), np.array([[4, 6]] * 3, BFLOAT16))
