"""Drives one executor directly, with no threads and no gRPC."""

from unittest import mock

import numpy as np

from teletensor.common import codec
from teletensor.common.device_names import DeviceName
from teletensor.common.packed import key_of
from teletensor.common.placement import DevicePlacementPolicy
from teletensor.common.specs import spec_of
from teletensor.protos.operation_pb2 import Operation
from teletensor.server.devices.device import open_devices
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.executor import Executor
from teletensor.server.execution.prepared import Prepared, operands_of
from teletensor.server.memory.budget import Memory
from teletensor.server.sessions.decoder import Decoder
from teletensor.server.sessions.uploads import Uploads
from teletensor.server.state.resources import Resources
from tests.support.wire import PEER


class Worker:
    """An executor that records its replies. Each op is sent as its own batch, whose number is the op's id."""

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
        self.executor = Executor(self, self.context.memory, self.pull, lambda: None, self.wait)
        self.on_wait = None
        self.peers = mock.Mock()
        self.decoder = Decoder(self.executor, self.peers, self.context, Uploads(self.context.allocate))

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

    def wait(self):
        assert self.on_wait, "it waited for room"
        self.on_wait()
        return True

    def arrive(self, index, number):
        self.event(
            self.executor.scheduler.receive, self.pulls[index], (np.array(number), spec_of(np.dtype("int64"), (), PEER))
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
