"""Parses and formats amounts of memory, and finds how much memory and how many cores this process may use."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

from teletensor.common.errors import InvalidArgumentError

DEFAULT_MEMORY_PERCENT = 80
MAX_THREADS = 1024
BLAS_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    rf"(?P<number>[\d_]{{0,30}}\.?\d{{1,30}}(e\+?\d\d?)?|\d{{1,30}}\.)\s*"
    rf"(?:(?P<percent>%)|(?P<prefix>[{_PREFIXES}])i?b?|b|bytes?)?",
    re.ASCII,
)


def parse_size(text: str) -> int:
    """Every spelling of a unit is a power of 1024, as in Docker. A percentage is of `total_memory()`."""
    if match := _SIZE.fullmatch(text.strip().lower()):
        with contextlib.suppress(ValueError):  # A misplaced underscore.
            number = Fraction(match["number"])
            if match["percent"]:
                number = number * total_memory() / 100 if number <= 100 else Fraction(0)
            elif match["prefix"]:
                number *= 1024 ** (_PREFIXES.index(match["prefix"]) + 1)
            if 1 <= number < 2**63:
                return int(number)
    raise InvalidArgumentError(
        f"{text!r:.80} is not an amount of memory. Give one like 4G, 512MiB, a number of bytes, or up to 100%."
    )


def show_size(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, len(_PREFIXES))
    return f"{size / 1024**power:,.1f} {_PREFIXES[power - 1].upper()}iB" if power > 0 else f"{size} bytes"


def total_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or less if a container or another control group limits this process."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for numbers in _limits(root, "memory", ["memory.max"], ["memory.limit_in_bytes"]):
        limits += numbers
    return min(limits)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if a control group limits its processor time."""
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for quota, period in _limits(root, "cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        if quota > 0:
            limits.append(max(quota // period, 1))
    return min(limits)


def _limits(root: Path, controller: str, files: Sequence[str], version_1_files: Sequence[str]) -> Iterator[list[int]]:
    """The numbers in these files, for each control group that sets them.

    The limits of all ancestor groups apply too. A container often sees its own group as the root.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        group = Path(path.lstrip("/"))
        if controllers and controller not in controllers.split(","):
            continue
        mount, names = root / "sys/fs/cgroup" / (controllers and controller), version_1_files if controllers else files
        for level in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # A file is missing, or says "max".
                yield [int(word) for name in names for word in (mount / level / name).read_text().split()]
