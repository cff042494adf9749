"""`numpy.emath`, with arrays on workers."""

import numpy.lib.scimath as _original

from teletensor.client.numpy.namespace import mirror as _mirror

__all__, __getattr__, __dir__ = _mirror(_original, __name__)
