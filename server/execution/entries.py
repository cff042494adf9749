"""What a handle stands for on a worker: a value, a pending value, or a failure."""

from typing import Any, TypeAlias

from teletensor.common.errors import InvalidArgumentError
from teletensor.common.failure import Failure
from teletensor.common.packed import split_key
from teletensor.common.specs import TensorSpec

# (array or resource, its spec), (Pending, None) or (Failure, None). One is made per op, so it is a plain tuple.
Entry: TypeAlias = tuple[Any, TensorSpec | None]


class Pending:
    """A future value. `key` is its handle's, or 0 if no handle names it. `origin` is a peer's device and key."""

    __slots__ = ("dependents", "key", "origin", "result", "stalled")

    def __init__(self, key: int = 0, origin: tuple[str, int] | None = None) -> None:
        self.key = key
        self.origin = origin
        self.result: Entry | None = None
        self.dependents: list[Any] = []
        self.stalled = False


class Table(dict[int, Entry]):
    """A session's handles. Only the executor writes; values never change, so any thread may read."""

    loss: tuple[int, Failure] | None = None  # An op id, and the failure that replaces all tensors up to it.

    def __missing__(self, key: int) -> Entry:
        op_id, output_num = split_key(key)
        if self.loss is not None and op_id <= self.loss[0]:
            return self.loss[1], None
        # An op that was refused outright has no known number of outputs, so its failure is kept under the first.
        first = self.get(key - output_num)
        if first is not None and isinstance(first[0], Failure):
            return first
        complaint = (
            f"this session has no tensor (op {op_id}, output {output_num}) on this worker. "
            "It was released, or never made here"
        )
        return Failure.of(InvalidArgumentError(complaint)), None
