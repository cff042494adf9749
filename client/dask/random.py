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
    def __init__(self, generator: Any, seed: Any) -> None:
        self._generator, self._seed = generator, seed

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._generator, name)

        def drawn(*args: Any, **kwargs: Any) -> Any:
            if (device := TASK_DEVICE.get()) is not None:
                return device.session.put(draw(self._generator, name, *args, **kwargs), device)
            # A choice from a NumPy array has NumPy's chunks. Dask takes the meta of any other from an unseeded draw.
            is_chunk = name == "choice" and self._seed is not None
            return method(*args, **kwargs) if is_chunk else TensorMeta(method(*args, **kwargs))

        return drawn

    def shuffle(self, order: Any, axis: int) -> None:
        """For `Generator.permutation`, on the client. This draw alone advances the user's bit generator."""
        np.random.Generator(self._seed).shuffle(order, axis)


class RandomState(_Draws):
    __module__ = _PACKAGE

    def __init__(self, seed: Any = None) -> None:
        super().__init__(SingleUseRandomState(seed), seed)


class PCG64(np.random.PCG64):
    __module__ = _PACKAGE


def _default_rng(bits: Any = None) -> _Draws:
    plain = np.random.PCG64()
    if bits is not None:
        plain.state = bits.state | {"bit_generator": "PCG64"}
    return _Draws(SingleUseGenerator(plain), bits)


sys.modules[_PACKAGE] = _package = types.ModuleType(_PACKAGE)
vars(_package).update(
    PCG64=PCG64,
    RandomState=RandomState,
    arange=np.arange,
    array=np.array,
    random=types.SimpleNamespace(RandomState=RandomState, default_rng=_default_rng),
)
