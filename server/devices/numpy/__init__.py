"""The NumPy back end: the array API standard, plus the few functions that kernels need beyond it."""

from types import SimpleNamespace

import numpy as np

from teletensor.server.devices.numpy import (
    arrays,
    casts,
    draws,
    elementary,
    lapack,
    numerics,
    products,
    reductions,
    scatter,
    scientific,
    selection,
    sets,
    strides,
    traits,
    unvectorized,
)

_PARTS = (
    arrays,
    casts,
    draws,
    elementary,
    lapack,
    numerics,
    products,
    reductions,
    scatter,
    scientific,
    selection,
    sets,
    strides,
    traits,
    unvectorized,
)

# A plain object, because a kernel looks its functions up on every call.
NUMPY = SimpleNamespace(**vars(np) | {name: getattr(module, name) for module in _PARTS for name in module.__all__})
