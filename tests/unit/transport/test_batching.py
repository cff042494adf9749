"""Cutting the queue into batches, on one thread."""

import random

import pytest

from teletensor.client.transport.batching import BATCH_BYTES, Outgoing, Pacer, SizedItem
from teletensor.protos.worker_pb2 import Item


def take_all(outgoing, batches):
    barrier, taken = outgoing.barrier(), []
    while barrier.sequence is None:
        taken.append(next(batches))
    return taken


def flattened(batches):
    """The bytes of the records and the ids of the other items, in the order in which a worker would run them."""
    items = (item for batch in batches for item in (*batch.items, Item(packed=batch.packed)))
    return [part for item in items for part in (item.packed if item.HasField("packed") else [-item.cancel])]


@pytest.mark.parametrize("count", [1, 15, 16, 17, 512, 513, 5000])
@pytest.mark.parametrize("share_of_records", [0, 0.5, 0.99, 1])
def test_records_items_and_reads_keep_their_order(count, share_of_records):
    rng, outgoing, expected, reads = random.Random(count), Outgoing(Pacer(1)), [], []
    for number in range(1, count + 1):
        if rng.random() < share_of_records:
            outgoing.add(record := rng.randbytes(3))
            expected += record
        elif number % 2:
            outgoing.add(SizedItem(Item(cancel=number)))
            expected.append(-number)
        else:
            outgoing.add(number)
            reads.append(number)
    (batch,) = take_all(outgoing, outgoing.batches(after=0))
    assert (flattened([batch]), list(batch.reads)) == (expected, reads)


def test_a_backlog_is_split_and_its_weight_settles_only_with_the_last_part():
    outgoing = Outgoing(Pacer(1))
    for _ in range(100):
        outgoing.add(SizedItem(Item(cancel=1), BATCH_BYTES // 8))
        outgoing.issued += 1
    batches = take_all(outgoing, outgoing.batches(after=0))
    assert [len(batch.items) for batch in batches] == [8] * 12 + [4]
    outgoing.acknowledge(settled=12, finished=12)
    assert outgoing.settled_weight == 0
    outgoing.acknowledge(settled=13, finished=12)
    assert outgoing.settled_weight == 100


def test_a_new_connection_gets_the_batches_that_the_worker_lacks_and_the_old_one_no_more():
    outgoing = Outgoing(Pacer(1))
    old = outgoing.batches(after=0)
    for record in b"a", b"b", b"c":
        outgoing.add(record)
        take_all(outgoing, old)
    outgoing.add(b"d")
    resent = take_all(outgoing, outgoing.batches(after=1))
    assert [(batch.sequence, batch.packed) for batch in resent] == [(2, b"b"), (3, b"c"), (4, b"d")]
    assert list(old) == []
