"""Hooks for `fork`, on the systems that have it."""

import os
from collections.abc import Callable


def register_at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`. Windows has neither that nor `fork`."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
