"""The executor alone, where a race is a list of events."""

import numpy as np
import pytest

from teletensor.common import codec, scheduling
from teletensor.common.packed import key_of
from teletensor.errors import CancelledError, ResourceExhaustedError
from teletensor.protos.operation_pb2 import AttrValue
from teletensor.protos.worker_pb2 import SessionRequest
from tests.support import wire
from tests.support.bare_executor import Worker
from tests.support.wire import PEER

AREA = {"dtypes": AttrValue(list=AttrValue.ListValue(type=[codec.encode_dtype(np.dtype("int64"))]))}


@pytest.fixture
def worker():
    return Worker()


def test_a_parked_op_holds_its_batch_but_not_later_ops(worker):
    parked = worker.issue("Neg", PEER)
    later = worker.issue("Neg", np.array(1))
    assert (worker.value(later), worker.frontiers) == (-1, (0, 0))
    worker.arrive(0, 5)
    assert (worker.value(parked), worker.frontiers) == (-5, (2, 2))


def test_a_handle_that_is_released_while_parked_still_serves_its_users(worker):
    parked = worker.issue("Neg", PEER)
    user = worker.issue("AddV2", parked, parked)
    worker.event(worker.executor.release, key_of(parked))
    worker.arrive(0, 5)
    assert list(worker.executor.table) == [key_of(user)]
    assert worker.value(user) == -10


def test_consuming_a_peers_tensor_spares_the_local_one_of_that_id(worker):
    local = worker.issue("Neg", np.array(1))
    message = wire.operation(2, "Neg", wire.on_peer(local))
    message.consumes_input = True
    worker.send(SessionRequest(sequence=2, items=[{"operation": message}]))
    assert worker.value(local) == -1


def test_a_graph_without_ops_still_consumes_its_feeds(worker):
    fed = [key_of(worker.issue("Neg", np.array(1)))]
    items = [{"register_graph": {"feed_count": 1}}, {"run_graph": {"feeds": fed, "consumed": fed}}]
    worker.send(SessionRequest(sequence=2, items=items))
    assert not worker.executor.table


def test_a_long_parked_chain_needs_no_recursion(worker):
    last = worker.issue("Unstage", **AREA)
    for _ in range(3000):
        last = worker.issue("Neg", last)
    worker.issue("Stage", np.array(3))
    assert worker.value(last) == 3


def test_a_peers_stall_gives_credit_back_and_is_passed_on(worker):
    last = worker.issue("Neg", worker.issue("Neg", PEER))
    worker.event(worker.executor.watch, worker, [key_of(last), key_of(last + 1)])
    worker.event(worker.executor.scheduler.stall, worker.pulls[0])
    assert (worker.frontiers, worker.stalls) == ((2, 0), [key_of(last)])
    last = worker.issue("Neg", last)
    assert (worker.frontiers, worker.stalls[-1]) == ((3, 0), key_of(last))
    worker.arrive(0, 5)
    assert (worker.frontiers, worker.answers[key_of(last)]) == ((3, 3), -5)


def test_stalled_ops_count_against_a_limit_that_refuses(worker, monkeypatch):
    monkeypatch.setattr(scheduling, "MAX_STALLED", 2)
    first = worker.issue("Unstage", **AREA)
    second, third = worker.issue("Neg", first), worker.issue("Unstage", **AREA)
    assert [(failure.op_id, failure.code) for failure in worker.failures] == [
        (third, ResourceExhaustedError.code.value[0])
    ]
    worker.issue("Stage", np.array(3))
    worker.issue("Stage", np.array(4))
    assert (worker.value(second), worker.value(worker.issue("Unstage", **AREA))) == (-3, 4)


def test_a_cancelled_put_does_not_let_later_ones_overtake_earlier_ones(worker):
    worker.issue("Stage", PEER)
    cancelled = worker.issue("Stage", np.array(2))
    worker.issue("Stage", np.array(3))
    worker.event(worker.executor.scheduler.stall, worker.pulls[0])
    worker.event(worker.executor.scheduler.stop_waiting, cancelled)
    worker.arrive(0, 1)
    assert [worker.value(worker.issue("Unstage", **AREA)) for _ in range(2)] == [1, 3]
    assert (worker.frontiers, worker.failures, worker.executor.scheduler.strands) == ((5, 5), [], {})


def test_a_peer_that_hears_of_a_cancellation_first_frees_no_op_that_it_covers(worker):
    peer = Worker()
    awaited = peer.issue("Unstage", **AREA)
    peer.event(peer.executor.scheduler.cancel_before, 4)
    worker.issue("Stage", PEER)
    worker.issue("Stage", np.array(2))  # It waits only for its turn.
    worker.event(worker.executor.scheduler.receive, worker.pulls[0], (peer.value(awaited), None))
    worker.issue("Stage", np.array(3))  # It was still on its way, ahead of the worker's own cancellation.
    worker.issue("Stage", np.array(4))
    assert (worker.value(worker.issue("Unstage", **AREA)), worker.failures) == (4, [])


def test_an_old_cancellation_that_comes_from_a_peer_spares_later_ops(worker):
    peer = Worker()
    awaited = peer.issue("Unstage", **AREA)
    peer.event(peer.executor.scheduler.cancel_before, 2)
    worker.issue("Neg", np.array(1))
    worker.issue("Stage", PEER)
    worker.issue("Stage", np.array(3))
    worker.event(worker.executor.scheduler.receive, worker.pulls[0], (peer.value(awaited), None))
    assert worker.value(worker.issue("Unstage", **AREA)) == 3


def test_stopping_a_wait_spares_an_op_that_only_waits_for_its_input(worker):
    put = worker.issue("Stage", PEER)
    worker.event(worker.executor.scheduler.stop_waiting, put)
    worker.arrive(0, 1)
    assert worker.value(worker.issue("Unstage", **AREA)) == 1
    get = worker.issue("Unstage", **AREA)
    worker.event(worker.executor.scheduler.stop_waiting, get)
    assert worker.value(get).code == CancelledError.code.value[0]
