"""State that outlives an op, and what a stateful kernel can ask for through its keyword-only parameter `state`."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from teletensor.common.device_arrays import is_exclusive
from teletensor.common.dtypes import DType
from teletensor.common.ops.registry import Array, Namespace
from teletensor.common.references import count_references
from teletensor.common.specs import Shape, TensorSpec

# TensorFlow's reserved `shared_name`. A resource whose name begins with it lives only as long as handles to it do.
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"

# A kernel's outputs, or a future of them if it has to wait. Cancelling the future withdraws the request.
Outcome: TypeAlias = list[Array] | Future[list[Array]]

# A part of a stored tensor: the positions to take along each of its axes.
Part: TypeAlias = tuple[range, ...]


class Container:
    """What the variables of one container have in common on a worker. It lives as long as one of them.

    Attributes:
        size: How many variables it should have on all workers together, or 0 if that is not known.
    """

    size = 0


class VariableCell:
    """A variable's storage, shared by any number of sessions. Hold `lock` to use `value`.

    A read hands out the buffer itself. So a write happens in place only if nothing else refers to the buffer, and on a
    copy otherwise: that is why an earlier read never changes.
    """

    def __init__(
        self, name: str, keeper: set["VariableCell"] | None = None, container: Container | None = None
    ) -> None:
        """A named cell is in `keeper` while it has a value, and so outlives the handles to it."""
        self.name = name
        self.lock = threading.Lock()
        self.value: Array | None = None
        self.container, self.position = container, 0
        self._keeper = keeper

    @property
    def nbytes(self) -> int:
        return int(getattr(self.value, "nbytes", 0))

    def assign(self, value: Array) -> None:
        self.value = value
        if self._keeper is not None:
            self._keeper.add(self)

    def destroy(self) -> None:
        """An anonymous variable stays readable, as in TensorFlow."""
        if self._keeper is not None:
            self.value = None
            self._keeper.discard(self)

    def writable(self, xp: Namespace) -> Array:
        """The buffer, to write to. The caller must hold no reference to it yet."""
        assert self.value is not None
        if count_references(getattr, self, "value") > 1 or not is_exclusive(self.value):  # A view refers to its base.
            self.value = xp.asarray(self.value, copy=True, order="C")
        return self.value


class Area(Protocol):
    """A staging area: a first-in, first-out queue of tuples of tensors."""

    def put(self, values: Sequence[Array]) -> Outcome: ...

    def take(self, dtypes: Sequence[DType], reserve: bool, taker: Any) -> Outcome:
        """On approval, a receipt comes first. The element goes back to the front if that is dropped unkept."""

    def reserve(self, dtypes: Sequence[DType], taker: Any) -> Outcome:
        """Gives a receipt, whether it is confirmed already, and the values. Unconfirmed, the reservation lapses."""

    def peek(self, index: int, dtypes: Sequence[DType]) -> Outcome: ...

    def size(self) -> int: ...

    def clear(self) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class FileReader(Protocol):
    def contents(self) -> dict[str, Any]:
        """What version 1 of `ArrayFileOpen` reports. It is equal for equal files."""

    def details(self) -> dict[str, Any]: ...

    def read(self, name: str, dtype: DType, shape: Shape, part: Part | None, xp: Namespace) -> Array:
        """`shape` may differ from the part's by axes of size 1."""


@runtime_checkable
class FileWriter(Protocol):
    def write(self, name: str, array: Array) -> None: ...

    def commit(self) -> None: ...


class KernelState(Protocol):
    """Everything here is on the op's device."""

    @property
    def client(self) -> Any:
        """Who takes from a staging area."""

    @property
    def capacity(self) -> int:
        """The most bytes that the device can hold."""

    def generator(self, seed: int, seed2: int) -> np.random.Generator:
        """The session's stream for this op type and seeds. Two zeros mean fresh entropy."""

    def variable(self, container: str, shared_name: str) -> VariableCell: ...

    def staging_area(self, container: str, shared_name: str, capacity: int, memory_limit: int) -> Area:
        """Finds or makes the area. A limit of 0 accepts whatever the area has."""

    def delete_staging_area(self, container: str, shared_name: str) -> None: ...

    def open_file(self, path: str, finds_model: bool = False) -> FileReader:
        """With `finds_model`, `path` may also be a model's folder or an index of shards."""

    def create_file(
        self, path: str, specs: Mapping[str, TensorSpec], format: str, metadata: Mapping[str, str]
    ) -> FileWriter: ...
