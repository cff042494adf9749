"""The executor against a model, under any order of requests, peers' news and cancellations."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from teletensor.common.failure import Failure
from teletensor.common.packed import ALL_OPS, RELEASE_RECORD, RELEASE_SLOT, key_of, split_key
from teletensor.common.specs import spec_of
from teletensor.errors import CancelledError, UnavailableError
from teletensor.protos.operation_pb2 import Graph
from teletensor.protos.worker_pb2 import Item, SessionRequest
from teletensor.server.execution.entries import Pending
from tests.support import wire
from tests.support.bare_executor import Worker
from tests.support.executor_model import CAPACITY, LANES, Failed, Model, Node

VARIABLE = 1
PURE = ["Identity", "Neg", "AddV2", "ReverseV2", "ArrayWrite", "ArrayWrite"]
ARITY = {"AddV2": 2, "ReadVariableOp": 0, "Unstage": 0}
AREA = {"dtypes": ["int64"], "capacity": CAPACITY}
GONE = Node("gone", result=Failed(0))

ages = st.integers(0, 3)  # Picks among the latest few, so that ops build on each other.
sources = st.lists(ages | ages | st.sampled_from(["peer", "peer", "inline", "gone"]), min_size=2, max_size=2)


def message_of(op_id, name, inputs):
    match name:
        case "ReverseV2":
            return wire.operation(op_id, name, *inputs, np.int32([0]))
        case "ArrayWrite":
            where = {"shape": [], "strides": [], "accumulate": True}
            return wire.operation(op_id, name, *inputs, np.int64(1), np.int64(1000), **where)
        case "Stage" | "Unstage":
            return wire.operation(op_id, name, *inputs, **AREA)
        case _ if name in LANES:
            return wire.operation(op_id, name, VARIABLE, *inputs, dtype="int64")
    return wire.operation(op_id, name, *inputs)


def is_same(entry, result):
    if isinstance(entry[0], Pending | Failure):
        return result is None if isinstance(entry[0], Pending) else result == Failed(entry[0].op_id)
    return isinstance(result, np.ndarray) and entry[0].tolist() == result.tolist()


def latest(among, age):
    return list(among)[-1 - age % len(among)]


class Read:
    """A peer's read. It keeps what it is given, as a reply does until it is sent."""

    def __init__(self, op_id):
        self.op_id, self.entry, self.was_told_of_stall = op_id, None, False

    def answer(self, read, entry):
        assert (read, self.entry) == (key_of(self.op_id), None)
        self.entry = entry

    def stalled(self, key):
        self.was_told_of_stall = True


class ExecutorMachine(RuleBasedStateMachine):
    """Items gather in a batch until a rule sends it. Whenever nothing is under way, all is compared with the model."""

    def __init__(self):
        super().__init__()
        self.worker, self.model = Worker(), Model()
        self.executor, self.scheduler = self.worker.executor, self.worker.executor.scheduler
        self.items, self.client_reads, self.sent = [], [], 0
        self.nodes, self.held, self.on_peer, self.slots = {}, {}, {}, {}
        self.reads, self.awaited_by_client = [], set()
        self.cancelled, self.impatient, self.has_stopped_all = set(), set(), False
        self.last_id = 2
        self.worker.progress = self._note_progress
        self.scheduler.fail = partial(self._note_failure, self.scheduler.fail)
        opening = wire.operation(VARIABLE, "VarHandleOp", dtype="int64", shape=[2], shared_name="v")
        self.items += [Item(operation=opening), Item(operation=message_of(2, "AssignVariableOp", [np.int64([0, 0])]))]
        self._release(2)
        self.put(now=True)

    @rule(now=st.booleans())
    def put(self, now):
        node = self._add("put", ())
        node.result = np.array([node.op_id, -1])
        self.items.append(wire.put(node.op_id, node.result))
        self._send(now)

    @rule(name=st.sampled_from(PURE), given=sources, packed=st.booleans(), consumes=st.booleans(), now=st.booleans())
    def compute(self, name, given, packed, consumes, now):
        self._issue(name, given, packed, consumes)
        self._send(now)

    @rule(name=st.sampled_from(list(LANES)[:3]), given=sources, packed=st.booleans(), now=st.booleans())
    def use_variable(self, name, given, packed, now):
        self._issue(name, given, packed)
        self._send(now)

    @rule(names=st.lists(st.sampled_from(["Stage", "Unstage"]), min_size=1, max_size=3), given=sources)
    def use_area(self, names, given):
        for name in names:
            self._issue(name, given, packed=False)
            given = given[::-1]
        self._send()

    @precondition(lambda self: self._data())
    @rule(
        feeds=st.lists(st.tuples(ages, st.booleans()), min_size=1, max_size=2),
        ops=st.lists(st.tuples(st.sampled_from([*PURE, *LANES]), sources, st.booleans()), max_size=4),
        runs=st.integers(1, 2),
    )
    def run_graph(self, feeds, ops, runs):
        """A second run finds its plans made, and so takes the shortcuts."""
        for run in range(runs):
            fed = [latest(self._data() or [0], age) for age, _ in feeds]
            keys = [key_of(op_id) for op_id in fed]
            consumed = [op_id for op_id, (_, consumes) in zip(fed, feeds, strict=True) if consumes]
            graph, base = Graph(feed_count=len(fed) + 1), self.last_id
            usable = [({"output_num": number}, self.held.get(op_id, GONE)) for number, op_id in enumerate(fed)]
            for number, (name, given, is_kept) in enumerate(ops, 1):
                chosen = [
                    (wire.on_peer(number), self._peer_node(base + number))
                    if source == "peer"
                    else latest(usable, source if isinstance(source, int) else 0)
                    for source in given[: ARITY.get(name, 1)]
                ]
                message = message_of(number, name, [operand for operand, _ in chosen])
                if LANES.get(name) == "variable":
                    message.op_inputs[0].remote_handle.op_id = 0
                    message.op_inputs[0].remote_handle.output_num = len(fed)
                graph.operations.append(message)
                node = self._add(name, [node for _, node in chosen], is_kept)
                graph.kept.extend([key_of(number)] * is_kept)
                usable += [(number, node)] * self._gives_data(node)
            self.items += [] if run else [Item(register_graph=graph)]
            fields = {"base_op_id": base, "feeds": [*keys, key_of(VARIABLE)], "consumed": map(key_of, consumed)}
            self.items.append(Item(run_graph=fields))
            for op_id in consumed:
                self.held.pop(op_id, None)
        self._send()

    @precondition(lambda self: self.held)
    @rule(age=ages, packed=st.booleans(), now=st.booleans())
    def release(self, age, packed, now):
        self._release(latest(self.held, age), packed)
        self._send(now)

    @rule(offset=st.integers(-3, 3), from_client=st.booleans())
    def read(self, offset, from_client):
        op_id = max(self.last_id + offset, 3)
        if from_client:
            self.client_reads.append(key_of(min(op_id, self.last_id)))
        else:
            self.reads.append(Read(op_id))
            self.executor.post(partial(self.executor.watch, self.reads[-1], [key_of(op_id)]))
        self._send()

    @precondition(lambda self: self.reads or self.worker.answers)
    @rule()
    def drop_answers(self):
        self.reads = [read for read in self.reads if read.entry is None]
        self.worker.answers.clear()

    @precondition(lambda self: self._open_pulls())
    @rule(age=ages, news=st.sampled_from(["value", "value", "stall", "failure", "loss"]), now=st.booleans())
    def hear_from_peer(self, age, news, now):
        op_id = latest(self._open_pulls(), age)
        node = self.on_peer[op_id]
        if news == "stall":
            node.is_stalled_on_peer = True
            tell = self.scheduler.stall
        elif news == "value":
            node.result = np.array([op_id, -2])
            tell = partial(self.scheduler.resolve, result=(node.result.copy(), spec_of(node.result.dtype, (2,), "")))
        else:
            node.result = Failed(op_id if news == "failure" else 0)
            failure = Failure.of(UnavailableError()).blaming(node.result.cause, "", "", 0)
            tell = partial(self.scheduler.resolve, result=(failure, None))
        for key, pending in zip(self.worker.pulled_keys, self.worker.pulls, strict=True):
            if key == key_of(op_id):
                self.executor.post(partial(tell, pending))
        self._send(now)

    @precondition(lambda self: self.model.unfinished())
    @rule(age=ages, how=st.sampled_from(["cancel", "stop_waiting"]), now=st.booleans())
    def cancel(self, age, how, now):
        node = latest(self.model.unfinished(), age)
        (self.cancelled if how == "cancel" else self.impatient).add(node.op_id)
        self.items.append(Item(**{how: node.op_id}))
        self._send(now)

    @precondition(lambda self: self.last_id > 25)
    @rule()
    def stop_all_waiting(self):
        self.has_stopped_all = True
        self.items.append(Item(stop_waiting=ALL_OPS))
        self._send()

    @precondition(lambda self: not (self.items or self.executor.mail))
    @invariant()
    def agrees_with_the_model(self):
        self._check_values()
        self._check_waits()
        self._check_reads()

    def teardown(self):
        """Whatever happened, the session can be wound up, and leaves nothing."""
        self._send()
        self.stop_all_waiting()
        while self._open_pulls():
            self.hear_from_peer(0, "value", now=True)
        for _ in range(CAPACITY):
            self.use_area(["Unstage"], [])
        self.use_variable("ReadVariableOp", [], packed=False, now=True)
        self.agrees_with_the_model()
        for op_id in [VARIABLE, *self.held]:
            self._release(op_id)
        self._send()
        watches = self.executor._watches
        assert self.worker.frontiers == (self.sent, self.sent)
        assert not any([self.executor.table, watches.by_key, watches.unissued, self.model.area])
        scheduler = self.scheduler
        assert not any([scheduler.parked, scheduler.strands, scheduler.settled, scheduler.finished])
        assert all(resource.staging_area.size == 0 for resource in self.worker.context.resources.describe())

    def _check_values(self):
        table = self.executor.table
        assert table.keys() == {key_of(op_id) for op_id in (VARIABLE, *self.held)}
        for op_id, node in self.held.items():
            assert is_same(table[key_of(op_id)], node.result), (node, table[key_of(op_id)])
        assert Counter(failure.op_id for failure in self.worker.failures) == Counter(self.model.root_failures)
        pulling = [node for node in self.model.nodes if any(given.name == "peer" for given in node.inputs)]
        assert sorted(self.worker.copies) == [node.op_id for node in pulling if node.result is not None]

    def _check_waits(self):
        unfinished, parked = self.model.unfinished(), self.scheduler.parked
        assert list(parked) == [node.op_id for node in unfinished]
        assert not self.cancelled & parked.keys()
        stalled = {op_id for op_id, task in parked.items() if task.is_stalled}
        assert stalled >= {node.op_id for node in self.model.stalled()}
        assert self.scheduler.stalled_count == len(stalled)
        assert not self.impatient & stalled
        assert not (self.has_stopped_all and any(node.has_started for node in unfinished))
        settled = min((node.batch - 1 for node in unfinished if node.op_id not in stalled), default=self.sent)
        assert self.worker.frontiers == (settled, min((node.batch - 1 for node in unfinished), default=self.sent))

    def _check_reads(self):
        self.awaited_by_client -= self.worker.answers.keys()
        answers = [(split_key(key)[0], (value, None)) for key, value in self.worker.answers.items()]
        for op_id, entry in answers + [(read.op_id, read.entry) for read in self.reads if read.entry]:
            is_missing = op_id not in self.held and is_same(entry, GONE.result)
            assert is_missing or is_same(entry, self.nodes[op_id].result), (self.nodes[op_id], entry)
        waiting = [read for read in self.reads if read.entry is None and read.op_id <= self.last_id]
        for op_id in [read.op_id for read in waiting] + [split_key(key)[0] for key in self.awaited_by_client]:
            assert op_id in self.scheduler.parked
        assert all(read.was_told_of_stall for read in waiting if self.scheduler.parked[read.op_id].is_stalled)

    def _issue(self, name, given, packed, consumes=False):
        chosen = [self._operand(source) for source in given[: ARITY.get(name, 1)]]
        node = self._add(name, [node for _, node in chosen])
        message = message_of(node.op_id, name, [operand for operand, _ in chosen])
        message.consumes_input = consumes
        if consumes and isinstance(chosen[0][0], int):
            self.held.pop(chosen[0][0], None)
        if not packed:
            self.items.append(Item(operation=message))
            return
        pattern = (name, consumes, *(type(operand) for operand, _ in chosen))
        if pattern not in self.slots:
            self.slots[pattern] = len(self.slots) + 1
            self.items.append(Item(prepare={"slot": self.slots[pattern], "operation": message}))
        self._pack(wire.record(self.slots[pattern], message))

    def _operand(self, source):
        """What goes in the message, and its node. A peer's op id may well be that of a local op."""
        if source == "peer":
            op_id = next(op_id for op_id in range(3, self.last_id + 99) if op_id not in self.on_peer)
            op_id = op_id if op_id <= self.last_id else 10**6 + len(self.on_peer)
            return wire.on_peer(op_id), self._peer_node(op_id)
        if source == "gone":
            return 2, GONE
        if source == "inline" or not self._data():
            return np.array([self.last_id, -3]), Node("inline", result=np.array([self.last_id, -3]))
        op_id = latest(self._data(), source)
        return op_id, self.held[op_id]

    def _peer_node(self, op_id):
        return self.on_peer.setdefault(op_id, Node("peer"))

    def _open_pulls(self):
        return [
            op_id
            for op_id, it in self.on_peer.items()
            if it.result is None and key_of(op_id) in self.worker.pulled_keys
        ]

    def _data(self):
        return [op_id for op_id, node in self.held.items() if self._gives_data(node)]

    def _gives_data(self, node):
        return node.name != "Stage" and not node.name.startswith("Assign")

    def _add(self, name, inputs, is_kept=True):
        self.last_id += 1
        node = self.nodes[self.last_id] = Node(name, tuple(inputs), self.last_id, self.sent + 1)
        self.model.nodes.append(node)
        if is_kept:
            self.held[node.op_id] = node
        return node

    def _release(self, op_id, packed=False):
        self.held.pop(op_id, None)
        if packed:
            self._pack(RELEASE_RECORD.pack(RELEASE_SLOT, key_of(op_id)))
        else:
            self.items.append(Item(release={"op_id": op_id}))

    def _pack(self, record):
        if not (self.items and self.items[-1].packed):
            self.items.append(Item())
        self.items[-1].packed += record

    def _send(self, now=True):
        if now:
            self.sent += 1
            items, reads, self.items, self.client_reads = self.items, self.client_reads, [], []
            self.awaited_by_client |= set(reads)
            self.worker.send(SessionRequest(sequence=self.sent, items=items, reads=reads))
            self.model.settle()

    def _note_progress(self, settled, finished):
        assert self.worker.frontiers[0] <= settled >= finished >= self.worker.frontiers[1]
        self.worker.frontiers = settled, finished

    def _note_failure(self, fail, op, op_id, source, failure, inputs):
        """Whether a cancellation came in time is a race, so the model takes the executor's word for it."""
        if (failure.kind, failure.op_id) == (CancelledError.__name__, op_id):
            assert op_id in self.cancelled | self.impatient or (
                self.has_stopped_all and op.op_type in ("Stage", "Unstage")
            )
            self.nodes[op_id].result = Failed(op_id)
        return fail(op, op_id, source, failure, inputs)


@pytest.mark.parametrize("scale", [1, pytest.param(40, marks=pytest.mark.slow)])
def test_the_executor_agrees_with_its_model(scale):
    examples = settings().max_examples * scale // 3
    # Shrinking takes longer than a test may.
    limits = settings(max_examples=examples, stateful_step_count=40, phases=[Phase.generate])
    run_state_machine_as_test(ExecutorMachine, settings=limits)
