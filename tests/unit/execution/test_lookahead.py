"""What the executor does while it is ahead of its program. A wait for room takes the next of a list of events."""

import numpy as np
import pytest

from teletensor.common import codec
from teletensor.common.packed import key_of, record_layout
from teletensor.common.specs import spec_of
from teletensor.errors import CancelledError, ResourceExhaustedError
from teletensor.protos.operation_pb2 import AttrValue
from teletensor.protos.tensor_pb2 import RemoteTensorHandle
from teletensor.protos.worker_pb2 import Item, SessionRequest
from teletensor.server.memory import resident
from teletensor.server.memory.budget import Memory
from tests.support import wire
from tests.support.bare_executor import Worker
from tests.support.wire import PEER

MIB = 1 << 20
AREA = {"dtypes": AttrValue(list=AttrValue.ListValue(type=[codec.encode_dtype(np.dtype("int64"))]))}


@pytest.fixture
def worker():
    return Worker(memory_limit=128 * MIB)  # Its lead is 8 MiB.


def send(worker, item):
    worker.send(SessionRequest(sequence=worker.last, items=[item]))


def large(worker):
    return worker.issue("Fill", np.array([MIB // 4]), np.array(1.0))


def loan_op(worker, given):
    worker.last += 1
    message = wire.operation(worker.last, "Identity", given)
    message.loan_bytes = 2 * MIB
    send(worker, Item(operation=message))
    return worker.last


def release(op_id):
    return Item(release=RemoteTensorHandle(op_id=op_id))


def most_loans_out(worker):
    """Lends 30 large tensors. A loan comes back only when the worker waits."""
    loans, most = [], 0
    worker.on_wait = lambda: worker.decoder.step(release(loans.pop(0)))
    for _ in range(30):
        loans.append(loan_op(worker, made := large(worker)))
        worker.executor.release(key_of(made))
        most = max(most, len(loans))
    return most


def test_a_producer_waits_for_its_loans_once_memory_has_grown(worker):
    assert 2 < most_loans_out(worker) < 8
    assert worker.context.memory.in_use() < 16 * MIB


def test_a_lost_peer_is_given_up_at_once_and_other_waits_go_on(worker):
    task = "/job:worker/task:7"
    introduction = worker.decoder.step(Item(peers={"addresses": {task: "localhost:1"}}))
    loss = worker.decoder.step(Item(lost_task=task))
    worker.executor.catch_up()
    introduction()
    assert [call[0] for call in worker.peers.method_calls] == ["give_up", "learn", "give_up"]
    assert 2 < most_loans_out(worker) < 8
    assert worker.context.memory.in_use() < 16 * MIB
    loss()
    introduction()
    assert worker.peers.method_calls[-1][0] == "learn"


def test_a_cancellation_that_ends_a_wait_for_room_reaches_the_rest_of_the_batch(worker):
    small = worker.issue("Identity", np.array(1.0))
    negation = wire.operation(0, "Neg", small)
    send(worker, Item(prepare={"slot": 1, "operation": negation}))
    while not worker.context.memory.is_tight(2 * MIB, 0):
        made = large(worker)
    worker.issue("Neg", PEER)
    worker.on_wait = lambda: worker.decoder.step(Item(cancel_before=worker.last + 3))
    ids, layout = (worker.last + 1, worker.last + 2), record_layout([None], [])
    records = b"".join(layout.pack(1, op_id, 0, key_of(given)) for op_id, given in zip(ids, (made, small), strict=True))
    worker.send(SessionRequest(sequence=ids[-1], packed=records))
    assert [worker.value(op_id).code for op_id in ids] == [CancelledError.code.value[0]] * 2


def test_a_loan_that_comes_back_before_it_is_made_is_not_waited_for(worker):
    made = large(worker)
    in_its_turn = worker.decoder.step(release(made + 1))
    worker.executor.catch_up()
    loan_op(worker, made)
    assert not worker.executor.lookahead.loans
    in_its_turn()
    assert list(worker.executor.table) == [key_of(made)]


def test_ops_behind_a_parked_one_wait_once_memory_has_grown(worker):
    factor, parked = worker.issue("Cast", PEER, DstT=AttrValue(type=codec.encode_dtype(np.dtype("float64")))), []
    worker.on_wait = lambda: (parked.append(len(worker.executor.scheduler.parked)), worker.arrive(0, 3))
    for _ in range(30):
        product = worker.issue("Mul", made := large(worker), factor)
        worker.executor.release(key_of(made))
    assert len(parked) == 1
    assert 2 < parked[0] < 8
    assert worker.value(product)[0] == 3


def test_work_that_needs_no_peer_runs_ahead_while_there_is_room(worker):
    worker.issue("Neg", PEER)
    sizes = []
    worker.on_wait = lambda: (sizes.append(worker.context.memory.in_use()), worker.arrive(0, 3))
    for _ in range(60):
        large(worker)
    assert len(sizes) == 1
    assert 96 * MIB < sizes[0] < 112 * MIB


def test_nothing_waits_for_an_op_that_waits_on_a_staging_area(worker):
    element = worker.issue("Unstage", **AREA)
    for _ in range(60):
        worker.issue("Mul", large(worker), element)
    assert not worker.failures


def test_pulls_wait_for_room_and_the_oldest_never_does(worker):
    copies = [loan_op(worker, RemoteTensorHandle(op_id=1000, device=PEER)) for _ in range(30)]
    assert 2 < len(worker.pulls) < 8
    for number in range(30):  # They all stay, so memory grows far past the lead.
        array = np.full(MIB // 4, float(number))
        worker.event(
            worker.executor.scheduler.resolve, worker.pulls[number], (array, spec_of(array.dtype, array.shape, PEER))
        )
    assert [worker.value(copy)[0] for copy in copies] == list(range(30))


def test_ops_that_wait_on_a_staging_area_count_against_the_limit():
    worker = Worker(memory_limit=MIB)
    waits = [worker.issue("Unstage", **AREA) for _ in range(1000)]
    assert 0 < len(worker.failures) < 700
    assert "--memory-limit" in worker.failures[0].message
    worker.issue("Stage", np.array(7), **AREA)
    worker.executor.catch_up()
    assert worker.value(waits[0]) == 7
    worker.executor.clear()
    assert worker.context.memory.in_use() < MIB // 8


def test_memory_that_cannot_go_back_counts_against_the_limit(monkeypatch):
    size = 50 * MIB
    monkeypatch.setattr(resident, "anonymous_bytes", lambda: size)
    memory = Memory(1024 * MIB, resident=resident.Resident(1024 * MIB, counts_waste=True))
    size += 900 * MIB
    memory.claim(100 * MIB)
    with pytest.raises(ResourceExhaustedError, match="lost to gaps"):
        memory.claim(500 * MIB)
    size -= 800 * MIB
    memory.claim(500 * MIB)
