"""The staging area itself, one event at a time."""

from concurrent.futures import Future

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from teletensor import errors
from teletensor.server.state import staging
from tests.support.ops.calls.staging import INT, area_of


def test_receipts_that_are_dropped_return_their_elements_in_order():
    area = area_of(0, 1, 2, 3)
    receipts = [area.take(INT, reserve=True)[0] for _ in range(3)]
    receipts[1].is_kept = True
    del receipts[0], receipts[0], receipts[0]
    assert [int(area.take(INT, reserve=False)[0]) for _ in range(area.size())] == [0, 2, 3]


def test_a_closed_area_waits_for_a_reserved_element():
    area = area_of(7)
    receipt, _ = area.take(INT, reserve=True)
    area.close()
    first, second = area.take(INT, reserve=False), area.take(INT, reserve=False)
    assert not first.done()
    del receipt
    assert first.result(0) == [7]
    assert isinstance(second.exception(0), errors.OutOfRangeError)


def test_a_small_put_does_not_overtake_a_large_one_but_follows_its_withdrawal():
    area = area_of(0, memory_limit=16)
    large, small = area.put([np.zeros(2)]), area.put([np.zeros(1)])
    assert not small.done()
    large.cancel()
    assert (small.done(), area.nbytes) == (True, 16)


def test_a_flood_of_waiting_puts_is_refused(monkeypatch):
    monkeypatch.setattr(staging, "MAX_WAITING_BYTES", 800)
    area = area_of(0, capacity=1)
    waiting = [area.put([np.array(1)]) for _ in range(100)]
    with pytest.raises(errors.ResourceExhaustedError, match="100 puts"):
        area.put([np.array(1)])
    waiting[5].cancel()
    assert isinstance(area.put([np.array(1)]), Future)


@settings(max_examples=200)
@given(
    st.integers(0, 2), st.lists(st.tuples(st.sampled_from(["put", "get", "cancel"]), st.integers(0, 30)), max_size=40)
)
def test_elements_leave_in_order_and_none_is_lost(capacity, events):
    area = area_of(capacity=capacity)
    puts, gets = {}, []

    def is_done(outcome):
        return isinstance(outcome, list) or (outcome.done() and not outcome.cancelled())

    for number, (event, choice) in enumerate(events):
        waiting = [it for it in (*puts.values(), *gets) if isinstance(it, Future) and not it.done()]
        if event == "put":
            puts[number] = area.put([np.array(number)])
        elif event == "get":
            gets.append(area.take(INT, reserve=False))
        elif waiting:
            waiting[choice % len(waiting)].cancel()
        accepted = [number for number, outcome in puts.items() if is_done(outcome)]
        taken = [int((it if isinstance(it, list) else it.result())[0]) for it in gets if is_done(it)]
        left = [int(area.peek(index, INT)[0]) for index in range(area.size())]
        assert taken + left == accepted
        assert not capacity or len(left) <= capacity
        assert not (left and any(isinstance(it, Future) and not it.done() for it in gets))
