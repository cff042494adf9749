"""The worker's one budget of memory, which all its threads share.

What is in use is the sum of three parts:

- *Claims* are exact: room reserved for what is about to be allocated, and large buffers, each followed by a weak
  reference to its owner until it is freed. So it does not matter who holds a buffer, or through how many views.
- The *bulk* is an upper bound on small tensors, which come too fast to follow. It grows as they are made, and nothing
  is given back when they go. Before anything is refused, a census of what the holders have sets it right.
- The *waste* is resident memory that neither explains, beyond an allowance. It is 0 unless the heap is in fragments.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.sizes import show_size, total_memory
from teletensor.server.devices.numpy.buffers import host_bytes, owner_of, owners_of
from teletensor.server.memory.resident import Resident

LARGE_BYTES = 1 << 20
TENSOR_OVERHEAD = 512  # An array's header, and its entry in a table.
TINY_BYTES = 1024
_MAX_GRANT_BYTES = 4 << 20
_MAX_LEAD_BYTES = 32 << 20
_REVIEW_BYTES = 16 << 20  # Resident memory is looked at whenever this much has been handed out.
_ROOM_PER_BYTE = 4
_NO_CEILING = 1 << 80
_QUICK_CENSUS_SECONDS = 0.002


class Holder(Protocol):
    def held(self) -> Iterable[Any]:
        """The values that it holds, once per reference. Any thread may call it, so it must not wait for a kernel."""

    def held_count(self) -> int:
        """A quick estimate of how many values `held` gives."""


class Allowance:
    """Room in the bulk that one thread spends without a lock. A census takes back what is left."""

    def __init__(self, grant: Callable[[], int]) -> None:
        self.left = 0
        self._grant = grant

    def spend(self, size: int) -> bool:
        while self.left < size:
            if not (granted := self._grant()):
                return False
            self.left += granted
        self.left -= size
        return True


class Memory:
    def __init__(self, limit: int, largest_device: int = 0, resident: Resident | None = None) -> None:
        """`largest_device` is the most memory that one GPU has. Give `resident` if the worker owns the process."""
        self.limit = limit
        self.lead = min(limit // 16, _MAX_LEAD_BYTES)  # What a session may take by running ahead of its program.
        self.roomy = limit - 2 * self.lead  # With more than this in use, none runs ahead.
        # Tiny tensors may pass the limit by this much, so that a full worker can still take an index or give a sum.
        self.headroom = max(limit // 64, 4 << 20)
        # A view takes no memory, but an op that read one larger than this would practically never finish.
        self.largest_view = max(limit, total_memory(), largest_device)
        self._lock = threading.Lock()  # Guards the totals.
        self._claimed = 0
        self._bulk = 0
        self._resident = resident
        self._waste = self._unreviewed = 0
        self._followed: dict[int, weakref.ref[Any]] = {}
        self._freed: deque[int] = (
            deque()
        )  # A buffer may be freed on a thread that holds the lock, so its size is queued here and subtracted later.
        self._census_lock = threading.Lock()  # Guards the rest.
        self._holders: weakref.WeakSet[Holder] = weakref.WeakSet()
        self._allowances: weakref.WeakSet[Allowance] = weakref.WeakSet()
        self._bulk_counted = 0
        self._values_counted = 0
        self._census_due = 0.0

    def add_holder(self, holder: Holder) -> None:
        with self._census_lock:
            self._holders.add(holder)

    def allowance(self) -> "Allowance":
        with self._census_lock:
            self._allowances.add(allowance := Allowance(self._grant))
        return allowance

    def claim(self, size: int, already: int = 0, *, may_refuse: bool = True) -> None:
        """Reserves room until `release` or `follow`. `already` is what the caller has claimed for the same purpose."""
        self._require(size, 0, self.limit if may_refuse else _NO_CEILING, already)

    def overdraw(self, size: int) -> None:
        """A quick claim of a few bytes, which is never refused."""
        with self._lock:
            self._claimed += size

    def claim_small(self, size: int) -> None:
        """For bookkeeping, which may take half of the headroom. The other half is left for the ops that end it."""
        self._require(size, 0, self.limit + self.headroom // 2)

    def release(self, size: int) -> None:
        with self._lock:
            self._claimed -= size

    def follow(self, owner: object, size: int) -> None:
        """Turns a claim of `size` into one that ends when `owner` does."""
        key, followed, freed = id(owner), self._followed, self._freed

        def forget(_: object) -> None:
            del followed[key]
            freed.append(size)

        reference = weakref.ref(owner, forget)
        if followed.setdefault(key, reference) is not reference:
            self.release(size)

    def follows(self, owner: object) -> bool:
        return id(owner) in self._followed

    def charge(self, size: int, tensors: int = 1, *, may_refuse: bool = True) -> None:
        """Counts small tensors with `size` bytes of content in all."""
        ceiling = self.limit + self.headroom * (size <= TINY_BYTES) if may_refuse else _NO_CEILING
        self._require(0, size + tensors * TENSOR_OVERHEAD, ceiling)

    def admit(self, value: Any) -> None:
        """Counts a tensor that came in a message, unless it is counted already."""
        owner = owner_of(value)
        if owner is None or self.follows(owner):
            return
        size = host_bytes(owner)
        if size < LARGE_BYTES:
            self.charge(size)
        else:
            self.claim(size)
            self.follow(owner, size)

    def in_use(self) -> int:
        """Exact, unless a slow census is recent. Then it is an upper bound."""
        self._take_census(_NO_CEILING)
        if self._waste:
            self._review(0)
        return self.at_most_in_use()

    def at_most_in_use(self) -> int:
        if self._freed:
            self._take(0, 0, _NO_CEILING)
        return self._claimed + self._bulk + self._waste

    def is_tight(self, size: int, awaited: int = 0) -> bool:
        """Whether work of about this size, and `awaited` bytes more, could leave too little for earlier work."""
        return self.exceeds(self.roomy - _ROOM_PER_BYTE * size - awaited)

    def exceeds(self, size: int) -> bool:
        """Whether more than this is in use. To spare a census, it may say so for a while after small tensors go."""
        excess = self.at_most_in_use() - size
        if 0 < excess <= self._bulk and self._bulk - self._bulk_counted >= LARGE_BYTES:
            self._take_census(excess)
            return self.at_most_in_use() > size
        return excess > 0

    def tick(self) -> None:
        if self._resident:
            self._resident.trim_if_quiet(self.at_most_in_use() - self._waste)

    def check_view(self, size: int) -> None:
        if size > self.largest_view:
            raise self.refusal(size)

    def refusal(self, needed: int, already: int = 0) -> ResourceExhaustedError:
        left = max(self.limit - self._claimed - self._bulk - self._waste + already, 0)
        lost = f", of which {show_size(self._waste)} is lost to gaps between small tensors or to caches" * bool(
            self._waste
        )
        return ResourceExhaustedError(
            f"it needs {show_size(needed + already)}, but the worker has {show_size(left)} left of "
            f"{show_size(self.limit)}{lost}. Drop tensors you no longer need, work on smaller parts, or raise the "
            "worker's --memory-limit"
        )

    def _grant(self) -> int:
        """Room for many small tensors at once, or 0 near the limit, where each must be charged on its own."""
        size = min(self.headroom // 4, _MAX_GRANT_BYTES)
        self._note_demand(size)
        lacking = self._take(0, size, self.limit)
        if lacking and self._bulk - self._bulk_counted >= self.headroom:
            self._take_census(lacking)
            self._review(size)
            lacking = self._take(0, size, self.limit)
        return 0 if lacking else size

    def _require(self, claimed: int, bulk: int, ceiling: int, already: int = 0) -> None:
        self._note_demand(claimed + bulk)
        if lacking := self._take(claimed, bulk, ceiling):
            self._take_census(lacking)
            self._review(claimed + bulk)
            if self._take(claimed, bulk, ceiling):
                raise self.refusal(claimed + bulk, already)

    def _note_demand(self, size: int) -> None:
        self._unreviewed += size  # A lost update only puts a review off.
        if self._unreviewed >= _REVIEW_BYTES:
            self._review(size)

    def _review(self, coming: int) -> None:
        self._unreviewed = 0
        if self._resident:
            self.at_most_in_use()
            self._waste = self._resident.waste(self._claimed, self._bulk, coming * (coming <= self.limit))

    def _take(self, claimed: int, bulk: int, ceiling: int) -> int:
        """Takes both amounts and returns 0, or takes nothing and returns the shortfall."""
        with self._lock:
            while self._freed:
                self._claimed -= self._freed.popleft()
            lacking = max(self._claimed + self._bulk + self._waste + claimed + bulk - ceiling, 0)
            if not lacking:
                self._claimed += claimed
                self._bulk += bulk
            return lacking

    def _take_census(self, lacking: int) -> None:
        """Counting millions of tensors is slow, so refusals reuse the last count until a new one could help."""
        with self._census_lock:
            started, before = time.monotonic(), self._bulk
            count = sum(holder.held_count() for holder in self._holders)
            notable = self._values_counted // 64
            may_help = count < self._values_counted - notable or before - self._bulk_counted >= max(
                lacking, notable * TENSOR_OVERHEAD
            )
            if started < self._census_due and not may_help:
                return
            for allowance in self._allowances:
                allowance.left = 0
            values = [value for holder in self._holders for value in holder.held()]
            small = (host_bytes(owner) for key, owner in owners_of(values).items() if key not in self._followed)
            self._bulk_counted, self._values_counted = sum(small) + len(values) * TENSOR_OVERHEAD, count
            with self._lock:
                self._bulk += self._bulk_counted - before
            took = time.monotonic() - started
            self._census_due = started + 10 * took if took > _QUICK_CENSUS_SECONDS else 0
