"""The closed op set. Importing this package declares every family."""

import importlib
import pkgutil

from teletensor.common.ops import families
from teletensor.common.ops.registry import OPS, find_op

__all__ = ["OPS", "find_op"]

for _family in pkgutil.iter_modules(families.__path__):
    importlib.import_module(f"{families.__name__}.{_family.name}")
