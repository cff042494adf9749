"""Views as operands and updates in place, on a bare executor. A repeat takes the shortcut, and a first run does not."""

import random

import numpy as np
import pytest

from teletensor.common.layout import indexed, row_major
from teletensor.common.packed import record_layout
from teletensor.protos.operation_pb2 import Graph, PreparedOperation
from teletensor.protos.worker_pb2 import Item, SessionRequest
from tests.support.bare_executor import Worker
from tests.support.wire import operation, put

BASE = np.arange(24.0).reshape(4, 6)
HUGE = 2**63 - 1


def send(worker, *items, packed=b""):
    worker.last += 1
    worker.send(SessionRequest(sequence=worker.last, items=items, packed=packed))


def on_views(op_id, name, *inputs, updates=False, **attrs):
    """An input is as for `operation`, or a pair of an op's id and a layout."""
    message = operation(op_id, name, *(given[0] if isinstance(given, tuple) else given for given in inputs), **attrs)
    message.updates_input = message.consumes_input = updates
    for added, given in zip(message.op_inputs, inputs, strict=True):
        if isinstance(given, tuple):
            shape, strides, offset = given[1]
            added.view.MergeFrom(type(added.view)(shape=shape, strides=strides, offset=offset))
    return message


def layout_of(index):
    return indexed(*row_major(BASE.shape), index)


def with_base(base=BASE):
    """The base is op 2, which owns its memory as an upload does not."""
    worker = Worker()
    send(worker, put(1, base), Item(operation=operation(2, "Mul", 1, np.float64(1))))
    return worker


def test_an_update_in_place_takes_no_new_memory():
    worker = with_base()
    address, expected = worker.value(2).ctypes.data, BASE.copy()
    for op_id, row in enumerate(range(1, 4), 3):
        target, source = (op_id - 1, layout_of((row, slice(row, None)))), (op_id - 1, layout_of((0, slice(row, None))))
        send(worker, Item(operation=on_views(op_id, "Sub", target, source, updates=True)))
        expected[row, row:] -= expected[0, row:]
    np.testing.assert_array_equal(worker.value(5), expected)
    assert worker.value(5).ctypes.data == address


@pytest.mark.parametrize("holder", [operation(3, "Identity", 2), operation(3, "Transpose", 2, np.int64([1, 0]))])
@pytest.mark.parametrize("target", [2, (2, layout_of(1))])
def test_an_update_spares_whatever_shares_the_memory(holder, target):
    worker = with_base()
    send(worker, Item(operation=holder), Item(operation=on_views(4, "AddV2", target, np.float64(100), updates=True)))
    assert (worker.value(3).sum(), worker.value(4).sum() - BASE.sum()) == (BASE.sum(), 2400 if target == 2 else 600)


def test_a_parked_op_keeps_its_layouts():
    worker = Worker()
    pending = worker.issue("Unstage", dtypes=operation(0, "Unstage", dtypes=["float64"]).attrs["dtypes"])
    send(worker, Item(operation=on_views(2, "Neg", (pending, layout_of((slice(None), 2))))))
    send(worker, Item(operation=operation(3, "Stage", BASE)))
    np.testing.assert_array_equal(worker.value(2), -BASE[:, 2])


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (on_views(3, "Sum", 2, (2, layout_of(0))), "give no shapes or axes"),
        (on_views(3, "MatMul", 2, 2, updates=True), "only an elementwise op"),
        (on_views(3, "AddV2", np.float64(1), 2, updates=True), "must be a tensor on this worker"),
        (on_views(3, "AddV2", (2, layout_of(0)), 1, updates=True), "does not fit in place"),
        (on_views(3, "Less", 2, 1, updates=True), "does not fit in place"),
        (on_views(3, "Neg", (2, ((3,), (0,), 0)), updates=True), "read-only"),
        (on_views(3, "Neg", (2, ((3,), (1,), 22))), "outside of x"),
        (on_views(3, "Neg", (2, ((1 << 50,), (0,), 0))), "it needs"),
    ],
)
def test_a_bad_view_or_update_fails_alone(message, complaint):
    worker = with_base()
    send(worker, Item(operation=message))
    assert complaint in worker.value(3).message
    np.testing.assert_array_equal(worker.value(1), BASE)


def test_a_graph_takes_no_views():
    worker, view = with_base(), on_views(1, "Neg", (0, layout_of(0)))
    send(worker, Item(register_graph=Graph(graph_id=1, feed_count=1, operations=[view], kept=[1 << 16])))
    send(worker, Item(run_graph={"graph_id": 1, "base_op_id": 2, "feeds": [2 << 16]}))
    assert "takes no views" in worker.value(3).message


@pytest.mark.parametrize("base", [BASE, np.zeros((0, 6)), BASE.ravel()], ids=["matrix", "empty", "vector"])
@pytest.mark.parametrize("rank", range(4))
def test_no_layout_reaches_outside_its_base(base, rank):
    worker, chance = with_base(), random.Random(rank)
    pattern = on_views(0, "ArrayCopy", (0, ((0,) * rank, (0,) * rank, 0)))
    send(worker, put(3, base), Item(prepare=PreparedOperation(slot=1, operation=pattern)))
    pack = record_layout([None], [rank]).pack
    send(worker, packed=pack(1, 4, 0, 2 << 16, 0, *[1] * 2 * rank))  # Later records can take the shortcut.
    numbers = [*range(-2, 8)] * 4 + [23, 24, HUGE, -HUGE - 1, HUGE // 2 + 1, HUGE // 8 + 1, 1 << 61]
    for op_id in range(5, 1500):
        offset, *sizes = chance.choices(numbers, k=1 + 2 * rank)
        shape, strides = sizes[:rank], sizes[rank:]
        send(worker, packed=pack(1, op_id, 0, 3 << 16, offset, *sizes))
        if isinstance(result := worker.value(op_id), np.ndarray):
            assert result.shape == tuple(shape)
            for index in np.ndindex(*shape) if result.size else ():
                position = offset + sum(at * stride for at, stride in zip(index, strides, strict=True))
                assert 0 <= position < base.size
                assert result[index] == position
        else:
            assert result.kind in ("InvalidArgumentError", "OutOfRangeError", "ResourceExhaustedError"), result
