"""Lets plain `einops` take tensors. It has no protocol for arrays, but looks for subclasses of its back ends."""

import contextlib
import functools

from teletensor.client.tensor.operand import Operand


@functools.cache  # Also keeps the class alive, which einops holds only weakly.
def register_with_einops() -> type | None:
    """Does nothing if einops is not installed."""
    with contextlib.suppress(ImportError):
        from einops._backends import NumpyBackend

        class TeletensorBackend(NumpyBackend):  # type: ignore[misc]
            framework_name = "teletensor"

            def is_appropriate_type(self, tensor: object) -> bool:
                return isinstance(tensor, Operand)

        return TeletensorBackend
    return None
