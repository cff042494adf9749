"""`numpy.lib`, with arrays on workers."""

import numpy.lib as _original

from teletensor.client.numpy.namespace import mirror as _mirror
from teletensor.numpy.lib import scimath as scimath
from teletensor.numpy.lib import stride_tricks as stride_tricks

__all__, __getattr__, __dir__ = _mirror(_original, __name__)
