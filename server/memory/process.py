"""Settings of the whole process, for one that many sessions share for weeks."""

import contextlib
import ctypes
import os
import platform
import resource
import sys

from teletensor.common.sizes import BLAS_THREAD_VARIABLES, MAX_THREADS, usable_cores
from teletensor.server.devices.numpy.threads import POOL

_SWITCH_SECONDS = 0.0005
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MIN_REUSED_BYTES, _MAX_REUSED_BYTES = 4 << 20, 256 << 20
_OLD_GLIBC_MAX_REUSED_BYTES = 32 << 20

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class _HeapStatistics(ctypes.Structure):
    """`struct mallinfo2`. `uordblks` is what is in use in the heaps, and `hblkhd` what is mapped block by block."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def prepare_to_be_shared(memory_limit: int) -> None:
    """Call it before any thread starts."""
    # An op passes through several threads, and each may wait this long for a busy session to release the GIL.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # The usual 1,024 descriptors are fewer than the connections and files that sessions are allowed.
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    _reuse_freed_memory(min(max(memory_limit // 8, _MIN_REUSED_BYTES), _MAX_REUSED_BYTES))


def _reuse_freed_memory(largest: int) -> None:
    """Keeps freed blocks of up to that size, since faulting in new pages takes as long as a kernel takes to fill them.

    `Resident` gives back what is not reused.
    """
    if _GLIBC is None:
        return
    # Only the main heap can hold large blocks, and each other one would keep the most that it ever needed.
    _GLIBC.mallopt(_M_ARENA_MAX, 1)
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        for size in (min(largest, _OLD_GLIBC_MAX_REUSED_BYTES), largest):
            if _GLIBC.mallopt(_M_MMAP_THRESHOLD, size):
                _GLIBC.mallopt(_M_TRIM_THRESHOLD, 4 * size)


def use_threads(count: int | None) -> None:
    """Sets how many threads a kernel may use. BLAS and torch follow a given count, unless their own variables are set.

    Call it before torch is imported. By default the count is `OMP_NUM_THREADS`, or else that of the usable cores.
    """
    if count is None:
        given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        count = min((int(given) if given.isdecimal() else 0) or usable_cores(), MAX_THREADS)
    elif not any(name in os.environ for name in BLAS_THREAD_VARIABLES):
        from threadpoolctl import threadpool_limits

        threadpool_limits(count)  # For NumPy's BLAS, which is loaded already.
        os.environ.update(dict.fromkeys(BLAS_THREAD_VARIABLES, str(count)))
    POOL.resize(count)


def give_back_free_memory() -> None:
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


def anonymous_bytes() -> int:
    """The resident memory that no file backs, or 0 where the system does not say."""
    _, resident, shared = _pages(3)
    return resident - shared


def allocated_bytes() -> int:
    """The memory that `malloc` has handed out, touched or not, or 0 where the system does not say."""
    if (mallinfo := getattr(_GLIBC, "mallinfo2", None)) is None:
        return _pages(6)[5]  # All private memory. Without this function, the heap reuses only small blocks.
    mallinfo.restype = _HeapStatistics
    heap = mallinfo()
    return int(heap.uordblks + heap.hblkhd)


def _pages(count: int) -> list[int]:
    """The first fields of `statm`, in bytes."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return [int(pages) * resource.getpagesize() for pages in file.read(256).split()[:count]]
    except OSError:
        return [0] * count
