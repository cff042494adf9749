import numpy as np

from tests.support.ops.calls.convolution import VALID
from tests.support.ops.calls.depthwise import NAME
from tests.support.ops.drawing import assert_refused, values_of
from tests.support.ops.examples import f32


def test_each_channel_has_filters_of_its_own():
    pixel, weights = f32([[[1, 10]]]), f32([[[1, 2], [3, 4]]])
    assert values_of(NAME, pixel, weights, **VALID) == [[[[[1, 2, 30, 40]]]]]
    assert_refused("has 4 channels, but the filter 2", NAME, np.tile(pixel, 2), weights, **VALID)
