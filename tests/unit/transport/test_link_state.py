"""A link's phases as lists of events, and the limits of the loss policy on a clock that the tests supply."""

import math
import random

import grpc
import pytest

from teletensor.client.transport.link_state import Intent, LinkState, Phase
from teletensor.common import transport
from teletensor.common.outages import CallFailed, ConnectionDropped, Symptom
from teletensor.protos.worker_pb2 import Opened

ACCEPTED, WORK, CLOSE = Opened(incarnation=7), Intent.WORK, Intent.CLOSE
BROKEN, REFUSED, SILENT = (ConnectionDropped(symptom, symptom.name) for symptom in Symptom)
REJECTED = CallFailed("it has restarted", grpc.StatusCode.NOT_FOUND)
OPENING, OPEN, RECONNECTING, LOST, REOPENING, CLOSED = Phase

LEADING_TO = {
    OPENING: [],
    OPEN: [ACCEPTED],
    RECONNECTING: [ACCEPTED, BROKEN],
    LOST: [ACCEPTED, REJECTED],
    REOPENING: [ACCEPTED, REJECTED, WORK],
    CLOSED: [ACCEPTED, CLOSE],
}


def after(events):
    state = LinkState()
    for event in events:
        state = state.after(event, now=0)
    return state


@pytest.mark.parametrize(
    ("phase", "accepted", "dropped", "rejected", "work"),
    [
        (OPENING, OPEN, OPENING, LOST, OPENING),
        (OPEN, OPEN, RECONNECTING, LOST, OPEN),
        (RECONNECTING, OPEN, RECONNECTING, LOST, RECONNECTING),
        (LOST, LOST, LOST, LOST, REOPENING),
        (REOPENING, OPEN, LOST, LOST, REOPENING),
        (CLOSED, CLOSED, CLOSED, CLOSED, CLOSED),
    ],
)
def test_every_event_in_every_phase(phase, accepted, dropped, rejected, work):
    state = after(LEADING_TO[phase])
    assert (state.phase, state.wants_connection) == (phase, phase not in (LOST, CLOSED))
    reached = [state.after(event, 0).phase for event in (ACCEPTED, BROKEN, REFUSED, SILENT, REJECTED, WORK, CLOSE)]
    assert reached == [accepted, dropped, dropped, dropped, rejected, work, CLOSED]


def test_a_link_resumes_on_the_same_process_and_reopens_on_any_in_a_new_epoch():
    events = [ACCEPTED, BROKEN, REJECTED, WORK, REFUSED, WORK, Opened(incarnation=8), BROKEN]
    states = [after(events[:end]) for end in range(1, len(events) + 1)]
    assert [state.epoch for state in states] == [0, 0, 0, 1, 1, 2, 2, 2]
    assert [state.incarnation for state in states] == [7, 7, 0, 0, 0, 0, 8, 8]


def test_the_first_cause_of_a_loss_stays_until_work_arrives():
    assert after([ACCEPTED, REJECTED, CallFailed("later"), BROKEN]).cause is REJECTED
    assert [after([ACCEPTED, REJECTED, event]).cause for event in (WORK, CLOSE)] == [None, None]


def test_the_address_is_looked_up_again_only_for_a_fresh_start():
    assert [phase for phase, events in LEADING_TO.items() if after(events).may_have_moved] == [REOPENING]
    assert after([REFUSED]).may_have_moved


def dial(state, now, network, until=100):
    """Acts on the state as a stream does. `network(now, limit)` returns how long a try takes, and its outcome."""
    while state.wants_connection and state.phase is not OPEN and now < until:
        now += state.outage.pause
        seconds, event = network(now, state.outage.connect_seconds(now))
        now += seconds
        state = state.after(event, now)
    return state, now


def dropped(event, at=0):
    """A link whose last contact was at time 0, and which noticed `event` at this time."""
    return after([ACCEPTED]).after(event, at), at


def refusing(now, limit):
    return 0, REFUSED


def resetting(now, limit):
    return 0, BROKEN


def silent(now, limit):
    return limit, SILENT


def back_at(time, network):
    return lambda now, limit: (0, ACCEPTED) if now >= time else network(now, limit)


@pytest.mark.parametrize(
    ("first", "network", "seconds", "cause"),
    [
        (dropped(BROKEN), refusing, 0.53, "its process has ended"),
        (dropped(BROKEN), resetting, 8.83, "frozen or unreachable: BROKEN"),
        (dropped(BROKEN), silent, 9.005, "frozen or unreachable: SILENT"),
        (dropped(SILENT, at=8), silent, 9, "frozen or unreachable: SILENT"),
        (dropped(SILENT, at=8), refusing, 8.53, "its process has ended"),
    ],
    ids=["killed", "cut off", "cut, then silent", "frozen", "frozen, then killed"],
)
def test_when_a_worker_is_lost(first, network, seconds, cause):
    state, now = dial(*first, network)
    assert (state.phase, now) == (LOST, pytest.approx(seconds))
    assert cause in str(state.cause)


def test_a_killed_worker_is_lost_within_1_second_however_its_refusals_are_timed():
    rng = random.Random(0)
    ends = [dial(*dropped(BROKEN), lambda now, limit: (rng.uniform(0, 0.1), REFUSED)) for _ in range(500)]
    assert all(state.phase is LOST and 0.5 <= now <= 1 for state, now in ends)


def test_any_worker_is_lost_within_10_seconds_of_the_last_contact_and_no_sooner_than_8():
    rng = random.Random(0)

    def erratic(now, limit):
        return rng.choice([(limit, SILENT), (0, BROKEN), (rng.uniform(0, limit), BROKEN)])

    ends = [dial(*first, erratic) for first in (dropped(BROKEN), dropped(SILENT, at=8)) for _ in range(2000)]
    assert all(state.phase is LOST and 8 < now <= 10 for state, now in ends)


@pytest.mark.parametrize("first", [dropped(BROKEN), dropped(SILENT, at=8)], ids=["cut", "frozen"])
@pytest.mark.parametrize("network", [resetting, silent])
def test_a_worker_that_is_back_within_8_seconds_is_resumed(first, network):
    for tenths in range(81):
        state, _ = dial(*first, back_at(tenths / 10, network))
        assert (state.phase, state.epoch) == (OPEN, 0)


def test_a_port_that_refuses_for_less_than_half_a_second_at_a_time_is_no_kill():
    assert dial(*dropped(BROKEN), back_at(0.5, refusing))[0].phase is OPEN
    flickering = back_at(8, lambda now, limit: (0, REFUSED if now % 0.6 < 0.45 else BROKEN))
    assert dial(*dropped(BROKEN), flickering)[0].phase is OPEN


def test_each_contact_begins_a_new_grace_period():
    state, now = after([ACCEPTED]), 0
    for _ in range(5):
        state, now = dial(state.after(BROKEN, now), now, back_at(now + 8, resetting))
    assert (state.phase, state.epoch, now >= 40) == (OPEN, 0, True)


@pytest.mark.parametrize(("network", "seconds"), [(refusing, 0), (resetting, 0), (silent, 1)])
def test_reopening_tries_once_for_up_to_a_second(network, seconds):
    state, now = dial(after(LEADING_TO[REOPENING]), 0, network)
    assert (state.phase, now) == (LOST, seconds)


@pytest.mark.parametrize("network", [refusing, resetting, silent])
def test_opening_waits_for_a_worker_that_is_not_up_yet(network):
    state, now = dial(LinkState(), 0, back_at(300, network), until=math.inf)
    assert state.phase is OPEN
    assert now <= 300.1 + (transport.SILENCE_SECONDS if network is silent else 0)


def test_keepalive_notices_silence_within_the_time_that_the_policy_assumes():
    options = transport._CHANNEL
    timeout = max(options["grpc.keepalive_timeout_ms"], options["grpc.http2.ping_timeout_ms"])
    assert options["grpc.keepalive_time_ms"] + timeout == 1000 * transport.SILENCE_SECONDS == 8000


@pytest.mark.parametrize(("seconds_each", "tries"), [(0.125, 81), (8, 10)])
def test_retries_end_after_10_fruitless_connections_and_10_seconds(seconds_each, tries):
    def fate(received):
        state = after([ACCEPTED])
        for count in range(1, 200):
            now = count * seconds_each
            state = state.after(BROKEN, now).after(Opened(incarnation=7, received=received(count)), now)
            if state.phase is LOST:
                return count, "the last with: BROKEN" in str(state.cause)
        return None

    assert fate(lambda _: 0) == (tries, True)
    assert fate(lambda count: count // tries) is None


def test_a_connection_that_a_download_crowds_out_loses_no_worker():
    state, crowded_out = after([ACCEPTED]), ConnectionDropped(Symptom.SILENT, "timeout", is_crowded_out=True)
    for now in range(0, 3600, 4):
        state = state.after(crowded_out, now)
    assert state.phase is RECONNECTING
    assert state.after(SILENT, 3600).after(SILENT, 3601).phase is LOST
