"""Reference counts, by which client and worker find out that a value is unshared and may be overwritten.

The object is looked up here and not passed in, so the count does not depend on what the caller's frame holds. What the
counting itself adds differs between interpreters, so it is measured at import.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any


def count_references(look_up: Callable[[Any, Any], object], holder: object, key: object) -> int:
    """How many references lead to `look_up(holder, key)`. `look_up` is `getattr` or `operator.getitem`."""
    return sys.getrefcount(look_up(holder, key)) - _overhead


def _calibrate() -> None:
    global _overhead
    holder = [object()]
    _overhead = count_references(operator.getitem, holder, 0) - 1
    holder *= 2
    if count_references(operator.getitem, holder, 0) != 2:
        raise ImportError("teletensor needs exact reference counts, as CPython has, to know when it may write in place")


_overhead = 0
_calibrate()
