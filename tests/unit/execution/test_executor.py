"""The executor alone, where a race is a list of events."""

from unittest import mock

import numpy as np
import pytest

from teletensor.common import codec
from teletensor.common.device_names import DeviceName
from teletensor.common.packed import key_of
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.specs import spec_of
from teletensor.errors import CancelledError, ResourceExhaustedError
from teletensor.protos.operation_pb2 import AttrValue, Operation
from teletensor.protos.worker_pb2 import SessionRequest
from teletensor.server.devices.device import open_devices
from teletensor.server.execution import scheduler
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.executor import Executor
from teletensor.server.execution.prepared import Prepared, operands_of
from teletensor.server.memory.budget import Memory
from teletensor.server.sessions.decoder import Decoder
from teletensor.server.sessions.uploads import Uploads
from teletensor.server.state.resources import Resources
from tests.support import wire
from tests.support.wire import PEER

AREA = {"dtypes": AttrValue(list=AttrValue.ListValue(type=[codec.encode_dtype(np.dtype("int64"))]))}


class Worker:
    """An executor, and a record of all that it says. Each op is a batch of its own, numbered like the op."""

    def __init__(self, memory_limit=1 << 30, resources=None, **context):
        task = DeviceName("worker", 0, 0)
        device = open_devices(["cpu"])[0].within(task)
        self.context = SessionContext(
            task,
            {device.name: device},
            DevicePlacementPolicy.SILENT,
            Memory(memory_limit),
            resources or Resources(),
            print,
            **context,
        )
        self.pulls, self.failures, self.answers, self.stalls, self.frontiers, self.last = [], [], {}, [], (0, 0), 0
        self.pulled_keys, self.copies = [], []
        self.executor = Executor(self, self.pull, lambda: None)
        self.decoder = Decoder(self.executor, mock.Mock(), self.context, Uploads(self.context.allocate))

    def send(self, request):
        steps = list(map(self.decoder.step, request.items))
        self.executor.run_batch(request.sequence, steps, request.packed, request.reads)

    def issue(self, name, *inputs, **attrs):
        """An input is an earlier op's id, an array, or PEER."""
        self.last += 1
        message = Operation(name=name, attrs=attrs)
        for given in inputs:
            if isinstance(given, np.ndarray):
                codec.write_tensor(message.op_inputs.add().tensor, given)
            else:
                message.op_inputs.add(remote_handle={"device": PEER} if given is PEER else {"op_id": given})
        op = Prepared(message, self.context)
        self.executor.run_batch(
            self.last, [lambda: self.executor.start(op, self.last, 0, operands_of(message))], b"", []
        )
        return self.last

    def event(self, action, *arguments):
        action(*arguments)
        self.executor.catch_up()

    def arrive(self, index, number):
        self.event(
            self.executor.scheduler.resolve, self.pulls[index], (np.array(number), spec_of(np.dtype("int64"), (), PEER))
        )

    def value(self, op_id):
        return self.executor.table[key_of(op_id)][0]

    def progress(self, settled, finished):
        self.frontiers = settled, finished

    def failed(self, failure):
        self.failures.append(failure)

    def answer(self, read, entry):
        self.answers[read] = entry[0]

    def stalled(self, key):
        self.stalls.append(key)

    def copied(self, op_id, urgent):
        self.copies.append(op_id)

    def pull(self, origin, key, pending):
        self.pulls.append(pending)
        self.pulled_keys.append(key)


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
    monkeypatch.setattr(scheduler, "MAX_STALLED", 2)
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
    assert (worker.frontiers, worker.failures, worker.executor.scheduler.lanes) == ((5, 5), [], {})


def test_stopping_a_wait_spares_an_op_that_only_waits_for_its_input(worker):
    put = worker.issue("Stage", PEER)
    worker.event(worker.executor.scheduler.stop_waiting, put)
    worker.arrive(0, 1)
    assert worker.value(worker.issue("Unstage", **AREA)) == 1
    get = worker.issue("Unstage", **AREA)
    worker.event(worker.executor.scheduler.stop_waiting, get)
    assert worker.value(get).code == CancelledError.code.value[0]
