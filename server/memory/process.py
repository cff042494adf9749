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
_FIRST_FREED_BYTES = 4 << 20
_M_ARENA_MAX, _ARENAS = -8, 2
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_KEPT_FOR_REUSE = {_M_TRIM_THRESHOLD: 128 << 20, _M_TOP_PAD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20}

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def prepare_to_be_shared() -> None:
    """Call it before any thread starts."""
    # An op passes through several threads, and each may wait this long for a busy session to release the GIL.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # The usual 1,024 descriptors are fewer than the connections and files that sessions are allowed.
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # By default there are eight heaps per core, and each comes to keep the most that any of its threads ever needed.
    if _GLIBC is not None:
        _GLIBC.mallopt(_M_ARENA_MAX, _ARENAS)
    # glibc keeps twice the largest block that it has seen freed. Until that is a few MiB, a loop over mid-sized tensors
    # gives its pages back and faults them in again on every turn, which can double its time.
    bytes(_FIRST_FREED_BYTES)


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


def keep_freed_memory() -> None:
    """A training step frees all its activations at once. Faulting their pages in again costs a tenth of the next."""
    if _GLIBC is not None:
        for parameter, value in _KEPT_FOR_REUSE.items():
            _GLIBC.mallopt(parameter, value)


def give_back_free_memory() -> None:
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)


def anonymous_bytes() -> int:
    """The resident memory that no file backs, or 0 where the system does not say."""
    _, resident, shared = _pages(3)
    return resident - shared


def mapped_bytes() -> int:
    """The private memory, touched or not, or 0 where the system does not say."""
    return _pages(6)[5]


def _pages(count: int) -> list[int]:
    """The first fields of `statm`, in bytes."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return [int(pages) * resource.getpagesize() for pages in file.read(256).split()[:count]]
    except OSError:
        return [0] * count
