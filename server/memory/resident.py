"""Keeps the process's resident memory close to what the budget counts.

The allocator keeps freed memory for reuse, and by itself gives back only the top of its heap. Trimming returns every
whole free page. What it cannot return is *waste*, which counts against the limit.
"""

import threading
import time

from teletensor.server.memory.process import anonymous_bytes, give_back_free_memory

_SPARE_BYTES = 96 << 20  # Freed memory that is reused needs no page faults, so some may stay.
_UNCOUNTED_BYTES = 192 << 20  # Beyond what the idle process takes: threads, caches and messages in transit.
_QUIET_SECONDS = 2
_PATIENCE = 10  # Trimming takes at most a tenth of the time, unless the limit is at stake.


class Resident:
    """Make it when the process is idle.

    `counts_waste` is False if much memory is none of the budget's business, as that of CUDA's libraries is.
    """

    def __init__(self, limit: int, counts_waste: bool) -> None:
        self._limit = limit
        self._most_waste = limit * 3 // 4 * counts_waste  # Whatever happens, the worker can still do something.
        self._idle = anonymous_bytes()
        self._lock = threading.Lock()
        self._needed = 0  # The most that was needed since the last trim.
        self._trim_due = self._quiet_at = 0.0
        self._stuck = 0  # The excess that the last trim of a quiet worker has left.

    def waste(self, claimed: int, bulk: int, coming: int) -> int:
        """Trims if that is due before `coming` bytes are allocated. Returns the waste, given the budget's totals."""
        with self._lock:
            self._needed = max(self._needed, claimed + coming)
            resident, started = anonymous_bytes() - self._idle, time.monotonic()
            self._quiet_at = started + _QUIET_SECONDS
            is_at_stake = resident + coming > self._limit + _UNCOUNTED_BYTES
            is_loose = resident + coming > min(2 * self._needed, self._limit) + _SPARE_BYTES
            if (is_loose and started >= self._trim_due) or (is_at_stake and self._most_waste):
                resident = self._trim()
            return min(max(resident - _UNCOUNTED_BYTES - claimed - bulk, 0), self._most_waste)

    def trim_if_quiet(self, in_use: int) -> None:
        """Gives back what was kept for reuse, once the worker has allocated little for a while."""
        with self._lock:
            if (now := time.monotonic()) < max(self._quiet_at, self._trim_due):
                return
            self._quiet_at = now + _QUIET_SECONDS
            excess = anonymous_bytes() - self._idle - in_use
            if excess > self._stuck + _SPARE_BYTES:
                self._stuck = excess = self._trim() - in_use
            self._stuck = max(min(self._stuck, excess), 0)

    def _trim(self) -> int:
        """Returns what stays resident."""
        started = time.monotonic()
        give_back_free_memory()
        self._needed = anonymous_bytes() - self._idle
        self._trim_due = started + _PATIENCE * (time.monotonic() - started)
        return self._needed
