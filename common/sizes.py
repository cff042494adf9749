"""Parses and formats amounts of memory, and finds how much this process may use."""

import contextlib
import os
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from teletensor.common.errors import InvalidArgumentError

DEFAULT_MEMORY_PERCENT = 80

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
    for file in _limit_files(root):
        with contextlib.suppress(OSError, ValueError):  # The file is missing, or says "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files(root: Path) -> Iterator[Path]:
    """The limits of all ancestor groups apply too. A container often sees its own group as the root."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                yield root / "sys/fs/cgroup" / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / level / "memory.limit_in_bytes"
