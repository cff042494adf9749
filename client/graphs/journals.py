"""Decides how a traced step keeps the old values of the tensors that it writes to, until all of it has succeeded.

Most writes give a new value, and the old one is simply kept. That would make a write to a part of a large tensor copy
all of it. So such writes stay in place, and a journal on the worker keeps the parts that they overwrite.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from teletensor.client.graphs.graph import Node, Ref

_ENTRY_BYTES = 128 << 10  # An entry in a journal takes about as long as a copy of this size.


class Write(NamedTuple):
    """A fed tensor that is to take the value of one of the fetches."""

    old: Ref
    fetch: int


def writes_in_place(nodes: Sequence[Node], old: Ref, new: Ref, is_alone: bool) -> list[int] | None:
    """The positions of the writes that need a journal, in order. None if it is better to keep the old value.

    If the tensor `is_alone` on its worker, its last write needs no entry: once that succeeds, so has the step.
    """
    positions = []
    while new != old:
        if nodes[new.node].type != "ArrayWrite" or not isinstance(target := nodes[new.node].inputs[0], Ref):
            return None
        positions.append(new.node)
        new = target
    positions = positions[is_alone:][::-1]
    spec = nodes[old.node].outputs[old.output]
    parts = (nodes[at].attrs["shape"] for at in positions if len(nodes[at].inputs) == 3)
    cost = _ENTRY_BYTES * len(positions) + sum(map(math.prod, parts)) * spec.dtype.itemsize
    return positions if cost < spec.nbytes else None
