"""What Dask's random functions draw with. For one seed, the chunks have the values that NumPy's would have.

Dask makes a generator for each chunk and draws from it once. So no draw waits for the generator's next state.
"""

import sys
import types
from typing import Any

import numpy as np

from teletensor.client.dask.metas import TASK_DEVICE, TensorMeta
from teletensor.client.numpy.random import SingleUseGenerator, SingleUseRandomState, draw

# Dask imports the package that a generator's class is from, and expects NumPy's names in it.
_PACKAGE = "teletensor_dask"


class _Draws:
    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._generator, name)

        def drawn(*args: Any, **kwargs: Any) -> Any:
            if (device := TASK_DEVICE.get()) is None:
                return TensorMeta(method(*args, **kwargs))
            return device.session.put(draw(self._generator, name, *args, **kwargs), device)

        return drawn


class RandomState(_Draws):
    __module__ = _PACKAGE

    def __init__(self, seed: Any = None) -> None:
        super().__init__(SingleUseRandomState(seed))


class PCG64(np.random.PCG64):
    __module__ = _PACKAGE


def _default_rng(bits: Any = None) -> _Draws:
    plain = np.random.PCG64()
    if bits is not None:
        plain.state = bits.state | {"bit_generator": "PCG64"}
    return _Draws(SingleUseGenerator(plain))


sys.modules[_PACKAGE] = _package = types.ModuleType(_PACKAGE)
vars(_package).update(
    PCG64=PCG64,
    RandomState=RandomState,
    arange=np.arange,
    array=np.array,
    random=types.SimpleNamespace(RandomState=RandomState, default_rng=_default_rng),
)
