import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import OPS
from teletensor.common.ops.families import convolution
from tests.support.ops.calls.convolution import VALID, draw_convolution, inputs_of
from tests.support.ops.harness import evaluate
from tests.support.ops.windows import reads


@pytest.mark.parametrize("is_channelwise", [False, True])
@settings(max_examples=max(100, settings().max_examples))
@given(data=st.data(), block=st.sampled_from([1, 50, 1000, 2**19]), short_run=st.sampled_from([0, 16]))
def test_results_follow_the_definition_whatever_the_block_size(is_channelwise, data, block, short_run):
    drawn = draw_convolution(data.draw, OPS["Conv2D"], "int8", is_channelwise=is_channelwise)
    tensors, order, attrs, (rows, columns) = drawn
    x, weights, dy = (tensor.astype(float) for tensor in tensors)
    y, dx, dweights = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(weights)
    depth = weights.shape[2]
    per_group = dy.shape[3] * depth // x.shape[3]
    for i, j, out in np.ndindex(dy.shape[1:]):
        (row_taps, ys), (column_taps, xs) = reads(i, *rows), reads(j, *columns)
        patch = np.ix_(range(len(x)), ys, xs, out // per_group * depth + np.arange(depth))
        taps = (*np.ix_(row_taps, column_taps, range(depth)), out)
        y[:, i, j, out] = np.tensordot(x[patch], weights[taps], 3)
        dx[patch] += np.multiply.outer(dy[:, i, j, out], weights[taps])
        dweights[taps] += np.tensordot(dy[:, i, j, out], x[patch], 1)
    calls = inputs_of(x.transpose(order), weights, dy.transpose(order))
    with mock.patch.multiple(convolution, _BLOCK_ELEMENTS=block, _SHORT_RUN=short_run):
        for name, expected in zip(calls, (y.transpose(order), dx.transpose(order), dweights), strict=True):
            assert_array_equal(evaluate(name, *calls[name], **attrs)[0], expected)


def test_same_padding_puts_the_odd_element_last():
    x, weights = np.int32([1, 2, 3]).reshape(1, 1, 3, 1), np.int32([10, 1]).reshape(1, 2, 1, 1)
    assert_array_equal(evaluate("Conv2D", x, weights, strides=[1] * 4, padding="SAME")[0].ravel(), [12, 23, 30])


def test_input_sizes_may_be_only_height_and_width():
    [dx] = evaluate("Conv2DBackpropInput", np.int32([2, 4]), np.ones((2, 4, 3, 2)), np.ones((5, 1, 1, 2)), **VALID)
    assert_array_equal(dx, np.full((5, 2, 4, 3), 2.0), strict=True)


def test_a_filter_that_just_overhangs_gives_an_empty_axis():
    assert evaluate("Conv2D", np.ones((1, 2, 2, 1)), np.ones((3, 1, 1, 1)), **VALID)[0].shape == (1, 0, 2, 1)


def test_no_channels_sum_to_zero():
    [y] = evaluate("Conv2D", np.ones((1, 1, 2, 0)), np.ones((1, 1, 1, 1)), **VALID)
    assert_array_equal(y.ravel(), [0, 0])


def test_padding_takes_no_memory():
    x, weights = np.arange(4.0).reshape(1, 2, 2, 1), np.ones((3, 3, 1, 1))
    assert_array_equal(
        evaluate("Conv2D", x, weights, strides=[1] * 4, padding="SAME", dilations=[1, 2**62, 2**62, 1])[0], x
    )


def test_patches_do_not_all_exist_at_once():
    x, weights = np.ones((1, 1, 40_000, 1), "float32"), np.ones((1, 500, 1, 1), "float32")
    tracemalloc.start()
    try:
        [y] = evaluate("Conv2D", x, weights, **VALID)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (y == 500).all()
    assert peak < y.nbytes * weights.size / 10


@pytest.mark.parametrize(
    ("filter_shape", "attrs", "complaint"),
    [
        ((4, 1, 4, 1), {}, "spans 4 does not fit a padded size of 2"),
        ((1, 1, 3, 1), {}, "4 channels are no multiple of the filter's 3"),
        ((1, 1, 2, 3), {}, "3 output channels do not divide into 2 groups"),
        ((0, 1, 4, 1), {}, "may be empty"),
        ((1, 1, 4, 1), {"strides": [2, 1, 1, 1]}, "strides must be 1 for batch and channels"),
        ((1, 1, 4, 1), {"dilations": [1, 0, 1, 1]}, "dilations must be 4 positive numbers"),
        ((1, 1, 4, 1), {"explicit_paddings": [0] * 8}, "must be empty when padding is 'VALID'"),
        ((1, 1, 4, 1), {"padding": "EXPLICIT", "explicit_paddings": [1] * 8}, "only height and width"),
    ],
)
def test_bad_geometry_is_explained(filter_shape, attrs, complaint):
    with pytest.raises(InvalidArgumentError, match=complaint):
        evaluate("Conv2D", np.ones((1, 2, 2, 4)), np.ones(filter_shape), **VALID | attrs)
