"""The checks of a trace's writes by index tensors. A tensor has to survive a bad index, so a call awaits them.

An index that is a NumPy argument is checked on the client. Of the other checks a call waits for the last, which
follows all before it. So it takes at most one round trip, however many writes and workers there are.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from teletensor.client.graphs.graph import Node, Output, Ref
from teletensor.client.tensor.storage import Storage
from teletensor.client.transforms.tracing import Trace, Traced
from teletensor.common.errors import OutOfRangeError


class Bound(NamedTuple):
    """The input with this number indexes an axis of this size."""

    number: int
    size: int

    def check(self, inputs: Sequence[Any]) -> None:
        index = inputs[self.number]
        for extreme in (int(index.min()), int(index.max())) if index.ndim else (int(index),):
            if not -self.size <= extreme < self.size:
                raise OutOfRangeError(f"index {extreme} is out of bounds for an axis of size {self.size}")


def split_checks(trace: Trace) -> tuple[list[Bound], Storage | None]:
    """What the client can check, and a value that fails if any other check does."""
    on_host = {
        output_of(proxy.placeholder).ref: number
        for number, proxy in enumerate(trace.proxies)
        if not proxy.placeholder.is_placed
    }
    bounds: dict[Bound, None] = {}
    last = None
    for check in trace.checks:
        if (found := _bounds_of(output_of(check.handle).node, trace.graph.definition.nodes, on_host)) is None:
            last = check
        else:
            bounds.update(dict.fromkeys(found))
    return list(bounds), last


def _bounds_of(check: Node, nodes: Sequence[Node], on_host: dict[Ref, int]) -> list[Bound] | None:
    """None if there is more to check than that. Shapes that were known have been checked while tracing."""
    value, *indices = check.inputs
    if not isinstance(value, Ref) or nodes[value.node].outputs[value.output].shape is None:
        return None
    bounds = []
    for index, size in zip(indices, check.attrs["shape"][check.attrs["axis"] :], strict=False):
        if not isinstance(index, Ref) or index not in on_host:
            return None
        spec = nodes[index.node].outputs[index.output]
        if spec.dtype.kind == "b" or not spec.nbytes:
            return None
        bounds.append(Bound(on_host[index], size))
    return bounds


def output_of(handle: object) -> Output:
    assert isinstance(handle, Traced)
    assert isinstance(handle.origin, Output)
    return handle.origin
