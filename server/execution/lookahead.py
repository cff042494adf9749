"""Bounds the memory that a session takes by running ahead of its program's order.

A worker is *ahead* while an earlier op is parked, or a peer has yet to take a *loan*: a handle that exists only to be
copied. Running on keeps the workers busy, but parked ops and loans keep tensors that the program has dropped. So:

- Once memory has grown by the *lead*, an op that would keep more of it waits for the earlier ones, and so does a pull.
- Near the limit, any op that allocates waits for the earlier ones. It then finds the room that it would after a sync.

These waits cannot form a cycle. Op ids rise over all of a session's workers, a loan's copy has the next id, and an op
waits only for lower ids. It never waits for a stalled op, which a later one may have to free.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from teletensor.common.packed import key_of
from teletensor.common.transport import MIN_LOAN_BYTES
from teletensor.server.execution.entries import Entry, Pending, Table
from teletensor.server.execution.prepared import PeerInput
from teletensor.server.execution.scheduler import Runnable, Scheduler, Task, refresh
from teletensor.server.memory.budget import TINY_BYTES, Memory

_MAX_ASKED = 64


class _Pull(NamedTuple):
    op_id: int
    origin: PeerInput
    key: int
    pending: Pending


class Lookahead:
    """For the executor's thread. `loans` has the keys of those that are out, oldest first."""

    def __init__(
        self, memory: Memory, table: Table, scheduler: Scheduler, pull: Callable[[PeerInput, int, Pending], None]
    ) -> None:
        self.loans: dict[int, None] = {}
        self._memory, self._table, self._scheduler, self._pull = memory, table, scheduler, pull
        self._lead = memory.lead
        self._floor: int | None = None  # The least memory in use since the worker got ahead.
        self._held_pulls: deque[_Pull] = deque()
        self._asked: list[_Pull] = []  # The pulls of loans that are under way.
        self._returned: set[int] = set()
        self._is_suspended = False

    def lend(self, key: int) -> None:
        self._lower_floor()
        if key not in self._returned:
            self.loans[key] = None

    def take_back(self, key: int) -> None:
        """Releases a loan at once. If the copy has failed, this may come before the op that makes the loan."""
        if key in self.loans:
            del self.loans[key]
            self._table.pop(key, None)
        else:
            self._returned.add(key)

    def forget(self, key: int) -> None:
        """The release that `take_back` was told of has had its turn."""
        self._returned.discard(key)

    def suspend(self) -> None:
        """Lets all ops through from now on, because what they wait for may never end."""
        self._is_suspended = True

    def holds_back(self, op: Runnable, op_id: int, inputs: Sequence[Entry], unmade: int = 0) -> bool:
        """Whether an op that could run should wait. `unmade` is what the ops before it have yet to allocate."""
        if not self._is_ahead(op_id) or self._lets_through(op_id):
            return False
        if op.lends and self._has_grown_by(self._lead):
            return True
        size = unmade + op.expected_bytes(inputs)
        return size > TINY_BYTES and self._is_tight(size)

    def holds_back_parking(self, op_id: int) -> bool:
        """Whether an op should wait rather than be parked. Behind one that waits long, such ops pile up tensors."""
        is_crowded = self._memory.exceeds(min(self._lower_floor() + self._lead, self._memory.roomy))
        return is_crowded and not self._lets_through(op_id) and self._overtakes(op_id)

    def holds_back_task(self, task: Task) -> bool:
        """For a parked op whose inputs have come."""
        if not (self.loans or self._overtakes(task.op_id)):
            return False
        refresh(task.inputs)
        return self.holds_back_parking(task.op_id) or self.holds_back(task.op, task.op_id, task.inputs)

    def holds_back_put(self, op_id: int, size: int) -> bool:
        return self._is_ahead(op_id) and not self._lets_through(op_id) and size > TINY_BYTES and self._is_tight(size)

    def pull(self, op_id: int, origin: PeerInput, key: int, pending: Pending) -> None:
        """Asks a peer for a tensor: at once unless it is a loan, and else when there is room."""
        pull = _Pull(op_id, origin, key, pending)
        if not origin.loan_bytes:
            self._pull(origin, key, pending)
        elif self._held_pulls or not self._try_to_ask(pull):
            self._held_pulls.append(pull)

    def note_progress(self) -> None:
        """Call it whenever parked ops may have ended or loans come back. It asks for the pulls that now have room."""
        if self._asked:
            self._asked = [pull for pull in self._asked if pull.pending.dependents and not pull.pending.stalled]
        held = self._held_pulls
        while held and (not held[0].pending.dependents or self._try_to_ask(held[0])):  # Its op may be cancelled.
            held.popleft()
        if not (self.loans or self._scheduler.settled):
            self._floor = None

    def clear(self) -> None:
        for collection in (self.loans, self._held_pulls, self._asked, self._returned):
            collection.clear()

    def _try_to_ask(self, pull: _Pull) -> bool:
        """However large the tensors are, one may arrive while the one before it is worked on."""
        size = pull.origin.loan_bytes
        has_grown = len(self._asked) >= _MAX_ASKED or self._has_grown_by(self._lead + size - self._awaited_bytes())
        if (has_grown and self._overtakes(pull.op_id)) or (self._is_ahead(pull.op_id) and self._is_tight(size)):
            return False
        self._asked.append(pull)
        self._pull(pull.origin, pull.key, pull.pending)
        return True

    def _lets_through(self, op_id: int) -> bool:
        return self._is_suspended or op_id < self._scheduler.cancellation.before

    def _awaited_bytes(self) -> int:
        return sum(pull.origin.loan_bytes for pull in self._asked)

    def _is_ahead(self, op_id: int) -> bool:
        return self._overtakes(op_id) or self._has_lent_before(op_id)

    def _overtakes(self, op_id: int) -> bool:
        return self._scheduler.oldest_unsettled() < op_id

    def _has_lent_before(self, op_id: int) -> bool:
        for key in self.loans:
            if key >= key_of(op_id):
                break
            if (spec := self._table[key][1]) and spec.nbytes >= MIN_LOAN_BYTES:
                return True
        return False

    def _has_grown_by(self, size: int) -> bool:
        return self._memory.exceeds(self._lower_floor() + size)

    def _lower_floor(self) -> int:
        used = self._memory.at_most_in_use()
        self._floor = used if self._floor is None else min(self._floor, used)
        return self._floor

    def _is_tight(self, size: int) -> bool:
        return self._memory.is_tight(size, self._awaited_bytes())
