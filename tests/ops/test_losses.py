import numpy as np
import pytest
from numpy import inf, log, nan
from numpy.testing import assert_allclose, assert_array_equal

from teletensor.common.errors import InvalidArgumentError
from tests.support.ops.calls.losses import DENSE, SPARSE
from tests.support.ops.harness import evaluate


def test_softmax_takes_huge_and_masked_logits():
    logits = np.float32([[1e30, 1e30], [-inf, 1], [0, -200], [-inf, -inf], [inf, 0]])
    assert_allclose(evaluate("Softmax", logits)[0], [[0.5, 0.5], [0, 1], [1, 0], [nan, nan], [nan, nan]])
    assert_allclose(evaluate("LogSoftmax", logits[:3])[0], [[-log(2)] * 2, [-inf, 0], [0, -200]], rtol=1e-6)


def test_labels_broadcast_and_need_not_sum_to_one():
    loss, backprop = evaluate(DENSE, log([[1.0, 3.0], [1.0, 1.0]]), np.array([2.0, 1.0]))
    assert_allclose(loss, [2 * log(4) + log(4 / 3), 3 * log(2)])
    assert_allclose(backprop, [[-1.75, -0.25], [-1.5, -0.5]])


def test_no_classes_cost_nothing():
    assert_array_equal(evaluate(DENSE, np.ones((2, 0)), np.ones((2, 0)))[0], [0, 0])


def test_a_masked_class_costs_only_when_it_is_the_label():
    loss, backprop = evaluate(SPARSE, np.array([[-inf, 1], [-inf, 1], [0, log(3)]]), np.array([1, 0, 0]))
    assert_allclose(loss, [0, inf, log(4)])
    assert_allclose(backprop, [[0, 0], [-1, 1], [-0.75, 0.75]])


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_must_name_a_class(label):
    with pytest.raises(InvalidArgumentError, match=rf"labels\[1\] = {label} is not in \[0, 3\)"):
        evaluate(SPARSE, np.ones((2, 3)), np.array([0, label]))


def test_l2_loss_halves_before_it_rounds():
    assert evaluate("L2Loss", np.float16([[256], [0]]))[0] == 2**15
    assert evaluate("L2Loss", np.ones((0, 3)))[0] == 0
