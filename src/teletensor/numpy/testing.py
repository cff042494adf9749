"""`numpy.testing`, whose assertions take tensors as the arrays that they stand for."""

import numpy.testing as _original

from teletensor.client.numpy.functions import on_arrays as _on_arrays
from teletensor.client.numpy.namespace import mirror as _mirror

__all__, __getattr__, __dir__ = _mirror(_original, __name__, _on_arrays)
