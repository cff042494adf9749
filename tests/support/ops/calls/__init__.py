"""Hypothesis strategies that draw valid calls of every op. Each module here registers those of one group of ops."""

import importlib
import pkgutil

from teletensor.common.ops import OPS
from tests.support.ops.calls.registry import SOURCES, STRATEGIES

__all__ = ["CALLABLE", "SOURCES", "STRATEGIES"]

# A placeholder has no valid call, since it is fed instead.
CALLABLE = sorted(OPS.keys() - {"Placeholder"})

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
