import queue

import pytest

from teletensor.common.queues import get_within


def test_a_wait_ends_even_if_its_time_is_up_before_it_begins():
    for _ in range(2000):  # On a busy machine, a plain `get` hangs about once in as many tries.
        with pytest.raises(queue.Empty):
            get_within(queue.SimpleQueue(), 1e-9)


@pytest.mark.parametrize("seconds", [0, 1e-9, None])
def test_an_item_that_is_there_is_taken(seconds):
    (box := queue.SimpleQueue()).put(7)
    assert get_within(box, seconds) == 7
