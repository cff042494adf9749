"""`numpy.random`, with NumPy's values in arrays on workers."""

import numpy.random as _original

from teletensor.client.numpy.namespace import mirror as _mirror
from teletensor.client.numpy.random import Generator as Generator
from teletensor.client.numpy.random import RandomState as RandomState
from teletensor.client.numpy.random import default_rng as default_rng
from teletensor.client.numpy.random import global_draw as _global_draw

__all__, __getattr__, __dir__ = _mirror(_original, __name__, _global_draw)
