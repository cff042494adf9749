"""`StagingArea`: a queue of tensors on a worker's device."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from teletensor.client.deadline import Deadline
from teletensor.client.handles import Device, Handle
from teletensor.client.placer import DeviceLike
from teletensor.client.session import session_for
from teletensor.client.tensor import Tensor
from teletensor.common.dtypes import DType, as_dtype
from teletensor.common.errors import CancelledError, DeadlineExceededError, InvalidArgumentError, OutOfRangeError
from teletensor.common.ops import OPS
from teletensor.common.ops.state import ANONYMOUS

# After a timeout, how long a busy or distant worker has to say whether it had an element after all.
_VERDICT_SECONDS = 1.0


class StagingArea:
    """A first-in, first-out queue of tuples of tensors, which stay on one device and are not copied.

    Args:
        dtypes: The dtype of each tensor in an element.
        capacity: The most elements that it holds. 0 is no limit, or the limit that a named area already has.
        memory_limit: The same for bytes.
        container: A namespace for `shared_name`.
        shared_name: None makes an area that goes with this object. A named one is shared with every session that
            names it on the same device, and stays until it is deleted.
        device: By default the scope's, else the first of the newest open session.
    """

    def __init__(
        self,
        dtypes: Sequence[Any],
        *,
        capacity: int = 0,
        memory_limit: int = 0,
        container: str = "",
        shared_name: str | None = None,
        device: DeviceLike | None = None,
    ) -> None:
        self._session = session_for(device)
        self.dtypes: tuple[DType, ...] = tuple(map(as_dtype, dtypes if isinstance(dtypes, list | tuple) else [dtypes]))
        if not self.dtypes:
            raise InvalidArgumentError("An element has one or more tensors, so `dtypes` cannot be empty.")
        self._attrs = {
            "dtypes": self.dtypes,
            "capacity": capacity,
            "memory_limit": memory_limit,
            "container": container,
            "shared_name": f"{ANONYMOUS}/{secrets.token_hex(16)}" if shared_name is None else shared_name,
        }
        (self._keeper,) = self._session.execute("StagingAreaHandle", device=device, **self._attrs)
        self._session._dispatcher.wait(self._keeper._handle)

    @property
    def device(self) -> Device:
        return self._keeper.device

    def put(self, values: Any, timeout: float | None = None) -> None:
        """Adds an element, waiting for room. After `DeadlineExceededError` it has not been added."""
        deadline = Deadline(timeout)
        values = values if isinstance(values, list | tuple) else [values]
        if len(values) != len(self.dtypes):
            raise InvalidArgumentError(f"An element is a list of {len(self.dtypes)} tensors, not of {len(values)}.")
        # A put cannot be undone, so only the worker's verdict will do, however long that takes.
        self._await([self._issue("Stage", values)[1]], deadline, "room in", verdict_seconds=None)

    def get(self, timeout: float | None = None) -> list[Tensor]:
        """Takes the oldest element, waiting for one. A get that times out or is interrupted takes nothing.

        Raises:
            OutOfRangeError: The area is closed and empty.
        """
        deadline = Deadline(timeout)
        (receipt, *values), done = self._issue("StageTake")
        try:
            self._await([done, *(value._handle for value in values)], deadline, "an element from")
            self._session._run(OPS["StageKeep"], [receipt], {}, None, may_wait=False)
        finally:
            # Now, and not when some traceback lets go of it: unless it was kept, this returns the element.
            done.device._link.release(done.key)
        return values

    def peek(self, i: int = 0, timeout: float | None = None) -> list[Tensor]:
        """The element at position `i` from the oldest, waiting for it. It stays in the area."""
        deadline = Deadline(timeout)
        values, _ = self._issue("StagePeek", i)
        self._await([value._handle for value in values], deadline, f"element {i} of")
        return values

    def size(self) -> int:
        return int(self._issue("StageSize")[0][0])

    def clear(self) -> None:
        """Drops all elements, which lets waiting producers go on."""
        self._session._dispatcher.wait(self._issue("StageClear")[1])

    def close(self) -> None:
        """For every session: puts fail from now on, and gets drain the area and then raise `OutOfRangeError`."""
        self._session._dispatcher.wait(self._issue("StageClose")[1])

    def __iter__(self) -> Iterator[list[Tensor]]:
        """Gets elements until the area is closed and empty."""
        while True:
            try:
                yield self.get()
            except OutOfRangeError:
                return

    def __repr__(self) -> str:
        name = self._attrs["shared_name"]
        label = "" if str(name).startswith(ANONYMOUS) else f" {name!r}"
        return f"<StagingArea{label} of ({', '.join(map(str, self.dtypes))}) on {self.device}>"

    def _issue(self, op_type: str, *inputs: Any) -> tuple[list[Tensor], Handle]:
        outputs, done = self._session._run(
            OPS[op_type], inputs, self._attrs, self.device, keep_completion=True, may_wait=False
        )
        assert done is not None
        return outputs, done

    def _await(
        self, outputs: list[Handle], deadline: Deadline, what: str, verdict_seconds: float | None = _VERDICT_SECONDS
    ) -> None:
        """Waits for one op. The worker decides a timeout, so one of 0 still succeeds if the area is ready."""
        wait, first = self._session._dispatcher.wait, outputs[0]
        try:
            wait(*outputs, deadline=deadline)
            return
        except (KeyboardInterrupt, DeadlineExceededError) as reason:
            first.device._link.stop_waiting(first.key)
            if isinstance(reason, KeyboardInterrupt):
                raise
        try:
            wait(*outputs, deadline=Deadline(verdict_seconds))
        except (CancelledError, DeadlineExceededError):
            raise deadline.exceeded(f"{what} {self!r}") from None
