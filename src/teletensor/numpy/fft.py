"""`numpy.fft`, with arrays on workers."""

import numpy.fft as _original

from teletensor.client.numpy.namespace import mirror as _mirror

__all__, __getattr__, __dir__ = _mirror(_original, __name__)
