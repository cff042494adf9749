"""NumPy, with arrays on workers: `import teletensor.numpy as np`."""

import numpy as _original

from teletensor.client.numpy.iteration import broadcast as broadcast
from teletensor.client.numpy.iteration import ndenumerate as ndenumerate
from teletensor.client.numpy.iteration import nditer as nditer
from teletensor.client.numpy.namespace import mirror as _mirror
from teletensor.client.numpy.overrides import c_ as c_
from teletensor.client.numpy.overrides import errstate as errstate
from teletensor.client.numpy.overrides import isscalar as isscalar
from teletensor.client.numpy.overrides import mgrid as mgrid
from teletensor.client.numpy.overrides import ndarray as ndarray
from teletensor.client.numpy.overrides import ogrid as ogrid
from teletensor.client.numpy.overrides import r_ as r_
from teletensor.client.numpy.overrides import seterr as seterr
from teletensor.numpy import fft as fft
from teletensor.numpy import lib as lib
from teletensor.numpy import linalg as linalg
from teletensor.numpy import random as random
from teletensor.numpy.lib import scimath as emath  # noqa: F401

__all__, __getattr__, __dir__ = _mirror(_original, __name__)
