"""Holds one session's kernels to the worker's budget.

What a kernel allocates depends on strides, on data and on NumPy's version. So a metered kernel asks for each large
array as it is about to be allocated, and one that allocates nothing runs however full the worker is. Only the memory
that BLAS, LAPACK, the FFT and torch take without asking has to be estimated beforehand.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from teletensor.common.device_arrays import Allocation
from teletensor.common.errors import ResourceExhaustedError
from teletensor.common.ops.state import VariableCell
from teletensor.server.devices.numpy.allocator import approving_context
from teletensor.server.devices.numpy.buffers import host_bytes, owners_of
from teletensor.server.devices.numpy.threads import POOL
from teletensor.server.memory.budget import LARGE_BYTES, TENSOR_OVERHEAD, Allowance, Memory
from teletensor.server.memory.process import allocated_bytes

T = TypeVar("T")

# Smaller temporaries are not metered, so a write in place, which works in blocks, is never stopped half way.
_ASKED_BYTES = 1 << 20


class Demand(NamedTuple):
    """What is known of a kernel's memory before it runs.

    Attributes:
        arrived: The inputs that came with the op, and so are not counted yet.
        entries: How many entries it adds to a table or a staging area.
        frees_as_much: Those entries replace others, so they are never refused.
        scratch: The bytes that it takes without asking, and gives back.
        unasked: The bytes that its results take without asking.
        touches_state: It works on variables or a staging area, whose values are counted already.
        is_numpy: All its allocations go through NumPy's allocator.
    """

    arrived: Sequence[Any] = ()
    entries: int = 0
    frees_as_much: bool = False
    scratch: int = 0
    unasked: int = 0
    touches_state: bool = False
    is_numpy: bool = True


class Meter:
    """For the executor's thread. `allocated` is what the last kernel allocated, whether or not it was freed again."""

    def __init__(self, memory: Memory, allowance: Allowance) -> None:
        self.allocated = 0
        self._memory = memory
        self._allowance = allowance
        self._context = approving_context(self._approve)
        self._claimed = 0
        self._scratch = 0
        self._baseline: int | None = None
        self._refusal: str | None = None

    def run(self, kernel: Callable[..., T], inputs: Sequence[Any], demand: Demand) -> T:
        """Runs a kernel within the budget. If it returns a list of (value, spec) pairs, those values are counted."""
        memory, self.allocated = self._memory, 0
        for value in demand.arrived:
            memory.admit(value)
        if demand.entries and not self._allowance.spend(demand.entries * TENSOR_OVERHEAD):
            memory.charge(0, demand.entries, may_refuse=not demand.frees_as_much)
        try:
            if demand.scratch >= _ASKED_BYTES:
                memory.claim(demand.scratch)
                self._scratch = demand.scratch
            if demand.unasked >= _ASKED_BYTES:
                memory.claim(demand.unasked)
                self._claimed = demand.unasked
            outcome = self._context.run(kernel, *inputs)
            if isinstance(outcome, list) and (self.allocated or not (demand.touches_state and demand.is_numpy)):
                self._keep([value for value, _ in outcome], inputs)
        except MemoryError:
            if self._refusal is None:
                raise
            raise ResourceExhaustedError(self._refusal) from None
        finally:
            if demand.touches_state and (self.allocated or not demand.is_numpy):
                self._keep_variables(inputs)
            self._reset()
        return outcome

    @contextlib.contextmanager
    def room_for_threads(self, scratch: int) -> Iterator[int]:
        """Claims `scratch` bytes for each of the pool's threads, or else for one. Yields for how many, perhaps 0."""
        if scratch < _ASKED_BYTES:
            yield POOL.size
            return
        for threads in (POOL.size, 1, 0):
            with contextlib.suppress(ResourceExhaustedError):
                self._memory.claim(threads * scratch, may_refuse=threads > 0)
                break
        try:
            yield threads
        finally:
            self._memory.release(threads * scratch)

    def _keep(self, values: Iterable[Any], old: Iterable[Any] = (), may_refuse: bool = True) -> None:
        """Counts the buffers that the kernel has made and that stay. Those of `old` were there before."""
        memory, small = self._memory, 0
        known = owners_of(old)
        for key, owner in owners_of(values).items():
            if key in known or memory.follows(owner):
                continue
            size = host_bytes(owner)
            if isinstance(owner, Allocation):  # Torch allocates without asking.
                self.allocated += size
            if size < LARGE_BYTES:
                small += size
                continue
            if size > self._claimed:
                memory.claim(size - self._claimed, self._claimed, may_refuse=may_refuse)
            self._claimed = max(self._claimed - size, 0)
            memory.follow(owner, size)
        if small:
            self._reset()
            memory.charge(min(small, self.allocated), 0, may_refuse=may_refuse)

    def _keep_variables(self, inputs: Iterable[Any]) -> None:
        for cell in inputs:
            if isinstance(cell, VariableCell):
                with cell.lock:  # Otherwise this reference could force another session's update to copy.
                    self._keep([cell.value], may_refuse=False)

    def _reset(self) -> None:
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
        """NumPy does not report freed temporaries, but the live ones cannot exceed what the heap has grown by."""
        in_use = allocated_bytes()  # Where that is unknown, temporaries count one by one.
        if self._baseline is None:
            self._baseline = in_use - self._claimed if in_use else 0
        alive = min(max(in_use - self._baseline, 0), self._claimed)
        self._memory.release(self._claimed - alive)
        self._claimed = alive
