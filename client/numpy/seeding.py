"""`SeedSequence` and the bit generators, which take only NumPy's own integers and arrays as seeds."""

import functools
from typing import Any

import numpy as np

from teletensor.client.numpy.functions import call_on_arrays

SEEDED = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64", "SeedSequence")


class _TakingTensors(type):
    """A stand-in makes instances of NumPy's own class, which workers and pickles know. A subclass of it is plain."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        original = _original_of(cls)
        return call_on_arrays(super().__call__ if original is cls else original, *args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return type.__instancecheck__(_original_of(cls), value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return type.__subclasscheck__(_original_of(cls), kind)

    def __eq__(cls, kind: object) -> bool:
        """For `type(bits) == np.random.PCG64`."""
        return kind is cls or kind is _original_of(cls)

    def __hash__(cls) -> int:
        return type.__hash__(_original_of(cls))


def _original_of(cls: type) -> type:
    original: type = vars(cls).get("_original", cls)
    return original


@functools.cache
def stand_in(name: str, module: str) -> type:
    """The class that `module` offers in place of NumPy's class of that name."""
    original = getattr(np.random, name)
    return _TakingTensors(name, (original,), {"_original": original, "__module__": module, "__doc__": original.__doc__})
