"""Values that leave a gradient tape: as a Python number, as an array, or into a staging area or a file.

What comes back is a constant, so its part of the gradient is lost. But most such values are only logged. So a tape
notes each escape, and `grad` warns of it only if the result took in a constant afterwards.
"""

import dis
import functools
import sys
import warnings
from types import CodeType
from typing import Any, NamedTuple

from teletensor.client.support import callsite


class GradientWarning(UserWarning):
    """A value that `grad` follows was read or stored. If it went back into the result, the gradient lacks its part."""


class Escape(NamedTuple):
    """`position` is how many entries the tape had at that moment."""

    position: int
    action: str
    module_globals: dict[str, Any]


class Escapes:
    """The first escape at each of the user's lines."""

    def __init__(self) -> None:
        self._by_line: dict[tuple[str, int], Escape] = {}

    def __bool__(self) -> bool:
        return bool(self._by_line)

    def add(self, position: int, action: str) -> None:
        frame, _ = callsite.user_frame()
        self._by_line.setdefault((frame.f_code.co_filename, frame.f_lineno), Escape(position, action, frame.f_globals))

    def warn_up_to(self, position: int) -> None:
        """Warns of those that came before the tape's entry number `position`."""
        for (file, line), escape in self._by_line.items():
            if escape.position <= position:
                warning = GradientWarning(
                    f"This line {escape.action} a value that is being differentiated, and no gradient passes through "
                    "that. To keep the gradient, compute with tensors: np.exp(x), not math.exp(x). If the value is "
                    "only logged or is meant as a constant, pass it through tt.stop_gradient() first."
                )
                module = str(escape.module_globals.get("__name__"))
                registry = escape.module_globals.setdefault("__warningregistry__", {})
                warnings.warn_explicit(warning, GradientWarning, file, line, module, registry)


def is_formatting() -> bool:
    """Whether `__float__` was called for `"%f" % tensor`, which has no hook of its own."""
    frame = sys._getframe(1)
    while frame.f_code.co_name == "__float__" and frame.f_back:
        frame = frame.f_back
    return frame.f_lasti in _percent_operators(frame.f_code)


@functools.lru_cache(maxsize=256)
def _percent_operators(code: CodeType) -> frozenset[int]:
    operators = (it for it in dis.get_instructions(code) if it.opname == "BINARY_OP")
    return frozenset(it.offset for it in operators if it.argrepr in ("%", "%="))
