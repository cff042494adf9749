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


def age(taker, ticks=staging.RESERVATION_TICKS):
    for _ in range(ticks):
        taker.age_reservations()


@pytest.mark.parametrize("is_in_time", [True, False])
def test_an_element_that_was_waited_for_goes_back_unless_it_is_confirmed(is_in_time):
    area, taker = area_of(), staging.Presence()
    first, second = area.reserve(INT, taker), area.take(INT, reserve=False)
    area.put([np.array(7)])
    receipt, is_confirmed, _ = first.result(0)
    age(taker, staging.RESERVATION_TICKS - is_in_time)
    assert (is_confirmed, area.reserved_count, receipt.confirm()) == (False, is_in_time, is_in_time)
    age(taker)
    assert second.done() != is_in_time
    del first, receipt  # Unkept, so it is the second getter's either way, and only once.
    assert (second.result(0), area.size(), area.reserved_count) == ([7], 0, 0)


def test_a_confirmed_element_holds_up_the_end_of_a_closed_area_for_long_only_if_its_taker_is_away():
    area, taker = area_of(7), staging.Presence()
    _receipt, is_confirmed, _ = area.reserve(INT, taker)
    area.close()
    other = area.take(INT, reserve=False)
    taker.set(False)
    age(taker)
    assert is_confirmed
    assert not other.done()
    taker.set(True)
    assert isinstance(other.exception(0), errors.OutOfRangeError)


def test_the_reservation_of_an_older_client_never_lapses():
    area, taker = area_of(), staging.Presence()
    taken = area.take(INT, reserve=True, taker=taker)
    area.put([np.array(7)])
    age(taker)
    assert (taken.result(0)[1], area.size(), area.reserved_count) == (7, 0, 1)
