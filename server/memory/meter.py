"""Holds one session's kernels to the worker's budget.

No rule predicts what a kernel takes: that depends on strides, on data and on NumPy's version. So a metered kernel asks
for each large array as it is about to be allocated, and one that allocates nothing runs however full the worker is.
"""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from teletensor.common.device_arrays import Allocation
from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.ops.state import VariableCell
from teletensor.server.devices.numpy.allocator import approving_context
from teletensor.server.devices.numpy.buffers import host_bytes, owners_of
from teletensor.server.memory.budget import LARGE_BYTES, Memory

T = TypeVar("T")

# Smaller temporaries go unasked, so that a write in place, which works in blocks, is never stopped half way.
_ASKED_BYTES = 1 << 20


class Meter:
    """For the executor's thread. After `run`, and also if that raises, call `keep` and then `reset`."""

    def __init__(self, memory: Memory) -> None:
        self.allocated = 0  # By the last kernel, whether or not it was freed again.
        self._memory = memory
        self._context = approving_context(self._approve)
        self._claimed = 0
        self._scratch = 0
        self._baseline: int | None = None
        self._refusal: str | None = None

    def run(self, kernel: Callable[..., T], inputs: Sequence[Any], scratch: int, results: int = 0) -> T:
        """`scratch` is what the kernel takes without asking and gives back, and `results` what it takes so to keep."""
        self.allocated = 0
        if scratch >= _ASKED_BYTES:
            self._memory.claim(scratch)
            self._scratch = scratch
        if results >= _ASKED_BYTES:
            self._memory.claim(results)
            self._claimed = results
        try:
            return self._context.run(kernel, *inputs)
        except MemoryError:
            if self._refusal is None:
                raise
            raise ResourceExhaustedError(self._refusal) from None

    def keep(self, values: Iterable[Any], old: Iterable[Any] = (), may_refuse: bool = True) -> None:
        """Counts the buffers that the kernel has made and that stay. Those of `old` were there before."""
        memory, small = self._memory, 0
        known = owners_of(old)
        for key, owner in owners_of(values).items():
            if key in known or memory.follows(owner):
                continue
            size = host_bytes(owner)
            if isinstance(owner, Allocation):  # Torch has not asked.
                self.allocated += size
            if size < LARGE_BYTES:
                small += size
                continue
            if size > self._claimed:
                memory.claim(size - self._claimed, self._claimed, may_refuse=may_refuse)
            self._claimed = max(self._claimed - size, 0)
            memory.follow(owner, size)
        if small:
            self.reset()
            memory.charge(min(small, self.allocated), 0, may_refuse=may_refuse)

    def keep_variables(self, inputs: Iterable[Any]) -> None:
        for cell in inputs:
            if isinstance(cell, VariableCell):
                with cell.lock:  # Or our reference could make another session's update take a copy.
                    self.keep([cell.value], may_refuse=False)

    def reset(self) -> None:
        if self._claimed or self._scratch:
            self._memory.release(self._claimed + self._scratch)
        self._claimed = self._scratch = 0
        self._baseline = self._refusal = None

    def _approve(self, size: int) -> bool:
        if size >= _ASKED_BYTES:
            if self._claimed + size > self._memory.headroom:
                self._release_temporaries()
            try:
                self._memory.claim(size, self._claimed + self._scratch)
            except (ResourceExhaustedError, MemoryError) as error:
                self._refusal = str(error)
                return False
            self._claimed += size
        self.allocated += size
        return True

    def _release_temporaries(self) -> None:
        """Nobody tells us of their end, but those that are alive cannot be more than the process has grown."""
        mapped = _mapped_bytes()
        if self._baseline is None:
            self._baseline = mapped - self._claimed if mapped else 0
        alive = min(max(mapped - self._baseline, 0), self._claimed)
        self._memory.release(self._claimed - alive)
        self._claimed = alive


def _mapped_bytes() -> int:
    """The process's private memory, touched or not. Where the system does not say, temporaries count one by one."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(256).split()[5]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return 0
