from tests.support.ops.drawing import assert_refused, values_of


def test_a_repeat_is_no_larger_than_its_total_says():
    assert values_of("ArrayRepeat", [7, 8], [2, 1], 3) == [[7, 7, 8]]
    assert_refused("do not add up to 3", "ArrayRepeat", [7, 8], [2, 10**12], 3)
    assert_refused("do not add up to 0", "ArrayRepeat", [1, 2, 3, 4], [2**62] * 4, 0)
    assert_refused("must not be negative", "ArrayRepeat", [7, 8], [4, -1], 3)
