"""`StagingArea`: a queue of tensors on a worker's device."""

import contextlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from teletensor.client.dispatch.handles import Device, Handle
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.support.deadline import NEVER, Deadline
from teletensor.client.support.interrupts import uninterrupted
from teletensor.client.tensor.interpreter import refuse_in_trace
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.common.dtypes import DType, as_dtype
from teletensor.common.errors import (
    CancelledError,
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    OutOfRangeError,
    UnavailableError,
    UnimplementedError,
)
from teletensor.common.ops import OPS
from teletensor.common.ops.state import ANONYMOUS
from teletensor.common.packed import split_key

T = TypeVar("T")

# After a timeout, how long to wait for the worker to confirm whether the get took an element.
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
        self._evaluator = evaluator_for(device)
        self._dispatcher = self._evaluator.dispatcher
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
        self._keeper: Handle = self._evaluator.run(OPS["StagingAreaHandle"], (), self._attrs, device)[0].root.handle
        self._dispatcher.wait(self._keeper)

    @property
    def device(self) -> Device:
        return self._keeper.device

    def put(self, values: Any, timeout: float | None = None) -> None:
        """Adds an element, waiting for room. After `DeadlineExceededError` it has not been added."""
        deadline = Deadline(timeout)
        values = values if isinstance(values, list | tuple) else [values]
        if len(values) != len(self.dtypes):
            raise InvalidArgumentError(f"An element is a list of {len(self.dtypes)} tensors, not of {len(values)}.")
        self.device.link.make_room(deadline)
        _, done = self._issue("Stage", values)
        self._await(done, partial(self._dispatcher.wait, done), deadline, "room in", can_abandon=False)

    def get(self, timeout: float | None = None) -> list[Tensor]:
        """Takes the oldest element, waiting for one. A get that times out or is interrupted takes nothing.

        Raises:
            OutOfRangeError: The area is closed and empty.
            UnimplementedError: There is a timeout, and the area is on a stock TensorFlow server.
        """
        deadline = Deadline(timeout)
        if timeout is not None and self._dispatcher.connection.is_tensorflow:
            raise UnimplementedError(
                "A TensorFlow server cannot call off a get, so one with a timeout could lose an element. Wait with "
                "peek(timeout=...), and then get() without one."
            )
        last_chance = Deadline(None if timeout is None else timeout + _VERDICT_SECONDS)
        self.device.link.make_room(deadline)
        op_type = "StageReserve" if self.device.is_current else "StageTake"
        receipt, is_kept = None, False
        try:
            while True:  # It repeats only if this process stalled for so long that the element went back.
                with uninterrupted():
                    (receipt, *outputs), done = self._issue(op_type)
                values = outputs[-len(self.dtypes) :]
                awaited = [done, *(value.root.handle for value in values)]
                if op_type == "StageTake":
                    self._await(done, partial(self._dispatcher.wait, *awaited), deadline, "an element from")
                    break
                wait = partial(self._dispatcher.wait_for_flag, outputs[0].root.handle, *awaited)
                if self._await(done, wait, deadline, "an element from") or self._confirm(
                    receipt, deadline, last_chance
                ):
                    break
            is_kept = True
            self._keep(receipt, True)
            return values  # This drops the receipt, which makes the get final. Until then it can be undone.
        except BaseException:
            if receipt is not None:
                with uninterrupted(), contextlib.suppress(Error):
                    if is_kept:
                        self._keep(receipt, False)
                    done.device.link.stop_waiting(done.key)
                    done.release()
            raise

    def peek(self, i: int = 0, timeout: float | None = None) -> list[Tensor]:
        """The element at position `i` from the oldest, waiting for it. It stays in the area."""
        deadline = Deadline(timeout)
        self.device.link.make_room(deadline)
        values, _ = self._issue("StagePeek", i)
        handles = [value.root.handle for value in values]
        self._await(handles[0], partial(self._dispatcher.wait, *handles), deadline, f"element {i} of")
        return values

    def size(self) -> int:
        """How many elements it has."""
        return int(self._issue("StageSize")[0][0])

    def clear(self) -> None:
        """Drops all elements, which lets waiting producers go on."""
        self._dispatcher.wait(self._issue("StageClear")[1])

    def close(self) -> None:
        """For every session: puts fail from now on, and gets drain the area and then raise `OutOfRangeError`."""
        self._dispatcher.wait(self._issue("StageClose")[1])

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
        refuse_in_trace("wait on a staging area", "Pass the element in, or use the ops Stage and Unstage")
        self.device.link.make_room()
        if self._keeper.key < self.device.link.first_key:
            # Raises if the worker was lost. An op by name would silently get a new area.
            self._dispatcher.wait(self._keeper)
        outputs, done = self._evaluator.start(OPS[op_type], inputs, self._attrs, self.device)
        assert done is not None
        return list(map(self._evaluator.tensor, outputs)), done.handle

    def _keep(self, receipt: Tensor, keep: bool) -> None:
        self._evaluator.start(OPS["StageKeep"], [receipt], {"keep": keep})

    def _confirm(self, receipt: Tensor, deadline: Deadline, last_chance: Deadline) -> bool:
        (answer,), _ = self._evaluator.start(OPS["StageConfirm"], [receipt], {})
        try:
            return self._dispatcher.wait_for_flag(self._evaluator.tensor(answer).root.handle, deadline=last_chance)
        except DeadlineExceededError:
            raise deadline.exceeded(f"an element from {self!r}") from None

    def _await(self, op: Handle, wait: Callable[..., T], deadline: Deadline, what: str, can_abandon: bool = True) -> T:
        """Calls `wait` until the op ends. The worker decides a timeout, so one of 0 succeeds if the area is ready."""
        link, key = self.device.link, op.key
        # A caller that gets another error in place of the op's answer must not get the op's own failure later.
        dismiss = partial(self._dispatcher.connection.failures.dismiss, split_key(key)[0])
        try:
            with contextlib.suppress(DeadlineExceededError):
                return wait(deadline=deadline)
            link.stop_waiting(key)
            with contextlib.suppress(DeadlineExceededError):
                return wait(deadline=Deadline(_VERDICT_SECONDS))
            link.cancel(key)
            if not can_abandon:  # A put cannot be undone, so wait for the worker's answer however long it takes.
                return wait(deadline=NEVER)
            dismiss()
        except KeyboardInterrupt:
            link.cancel(key)
            dismiss()
            raise
        except UnavailableError:
            dismiss()
            raise
        except CancelledError:
            if deadline.remaining() != 0:
                raise
        raise deadline.exceeded(f"{what} {self!r}")
