"""`numpy.lib.stride_tricks`, with arrays on workers."""

import numpy.lib.stride_tricks as _original

from teletensor.client.numpy.namespace import mirror as _mirror

__all__, __getattr__, __dir__ = _mirror(_original, __name__)
