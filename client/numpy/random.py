"""NumPy's generators, giving tensors with exactly NumPy's values.

The state stays here, in NumPy's own generator, so other libraries can share it and no failure can lose it. A small draw
is made here and uploaded. A large one is made on a worker, and the call waits for the state that comes back.
"""

import functools
import math
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from teletensor.client.arrays.arguments import array_like, home_of, integer, integers
from teletensor.client.arrays.calls import call_all
from teletensor.client.arrays.searching import take
from teletensor.client.numpy.functions import call_on_arrays, uploaded
from teletensor.client.numpy.seeding import SEEDED, stand_in
from teletensor.client.session import current_session
from teletensor.client.support import callsite
from teletensor.client.tensor.interpreter import Untraceable, is_tracing
from teletensor.client.tensor.open_sessions import evaluator_for
from teletensor.client.tensor.operand import Operand
from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.families.numpy_random import METHODS, REQUIRED, HostGenerator, pack_state, restore_state
from teletensor.common.specs import Shape

T = TypeVar("T", bound=type)

# Up to this many values, an upload costs less than a wait for the worker.
_SMALL_DRAW = 8192
_PUBLIC_MODULE = "teletensor.numpy.random"  # What pickles name. NumPy's own would bring back NumPy's classes.
_NOT_DRAWS = ("get_state", "seed", "set_state", "spawn")
# Not a `WeakKeyDictionary`, whose Python callback would swallow a Ctrl-C.
_locks: dict[weakref.ref[Any], threading.RLock] = {}


class SingleUseGenerator(np.random.Generator):
    """It is dropped after one draw, which therefore does not wait for the next state."""


class SingleUseRandomState(np.random.RandomState):
    """As `SingleUseGenerator`."""


def draw(generator: HostGenerator, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """What the method `name` of one of NumPy's own generators gives, with tensors for arrays."""
    if is_tracing():
        raise Untraceable("it draws from NumPy's stream, unlike teletensor.array_api.random")
    with _lock_of(generator):
        if (special := _SPECIAL.get(name)) and (result := special(generator, *args, **kwargs)) is not NotImplemented:
            return result
        if name in METHODS and (result := _from_distribution(generator, name, args, kwargs)) is not NotImplemented:
            return result
        given = (*args, *kwargs.values())
        if isinstance(out := kwargs.get("out"), Operand):
            del kwargs["out"]
            sized = {} if name == "permuted" or kwargs.get("size") is not None else {"size": out.shape}
            out[...] = draw(generator, name, *args, **kwargs | sized)  # type: ignore[index]
            return out
        return uploaded(_on_client(generator, name, *args, **kwargs), given)


def _lock_of(generator: HostGenerator) -> threading.RLock:
    """Held from reading a state to restoring the next. Generators that share a bit generator share it.

    A bit generator takes no weak reference, so its own lock stands for it. That one is not reentrant in every NumPy.
    """
    bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator  # noqa: SLF001
    return _locks.get(weakref.ref(bits.lock)) or _locks.setdefault(
        weakref.ref(bits.lock, _locks.pop), threading.RLock()
    )


def _on_client(generator: HostGenerator, name: str, /, *args: Any, **kwargs: Any) -> Any:
    kind = np.random.Generator if isinstance(generator, np.random.Generator) else np.random.RandomState
    return getattr(kind, name)(generator, *args, **kwargs)


def _from_distribution(generator: HostGenerator, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    defaults, dtype = METHODS[name]
    if not (kwargs or len(args) > len(defaults) or any(isinstance(item, Operand) for item in args)):
        return NotImplemented  # As a rule this is a single number, in a loop.
    names = [*defaults, "size", "dtype"]
    positional = dict(zip(names, args, strict=False))
    bound = {**defaults, "size": None, "dtype": dtype, **positional, **kwargs}
    is_valid = len(args) <= len(names) == len(bound) and positional.keys().isdisjoint(kwargs)
    *parameters, size, dtype = bound.values()
    if not is_valid or any(item is REQUIRED for item in parameters):
        return NotImplemented
    if name in ("integers", "randint") and parameters[1] is None:
        parameters = [0, parameters[0]]
    if any(type(item) is int and item.bit_length() > 63 for item in parameters):
        return NotImplemented
    parameters = list(map(array_like, parameters))
    shape = np.broadcast_shapes(*(item.shape for item in parameters)) if size is None else integers(size, "size")
    return _on_worker(generator, name, shape, parameters, dtypes.as_dtype(dtype)) if shape else NotImplemented


def _on_worker(generator: HostGenerator, name: str, shape: Shape, parameters: list[Any], dtype: DType) -> Any:
    tensors = [item for item in parameters if isinstance(item, Operand) and item.ndim]
    if not tensors and math.prod(shape) <= _SMALL_DRAW:
        return NotImplemented
    current_session()
    home = home_of(tensors[0]) if tensors else None
    placer = evaluator_for(home).placer
    device = placer.requested(home) or placer.first
    if not device.is_current or (state := pack_state(generator)) is None:
        return NotImplemented
    values, state = call_all("ArrayNumpyRandom", shape, state, parameters, device=device, method=name, dtype=dtype)
    if not isinstance(generator, SingleUseGenerator | SingleUseRandomState):
        restore_state(generator, state.numpy())
    return values


def _permutation(generator: HostGenerator, x: Any, *more: Any, **options: Any) -> Any:
    if isinstance(x, Operand) and x.ndim:
        axis = _axis_for(generator, *more, **options)
        return take(x, draw(generator, "permutation", x.shape[axis]), axis=axis)
    if not isinstance(x, int | np.integer | Operand):
        return NotImplemented
    count = integer(x, "x")
    order = _on_worker(generator, "permutation", (count,), [np.int64(count)], dtypes.INT64)
    return uploaded(_on_client(generator, "permutation", count)) if order is NotImplemented else order


def _shuffle(generator: HostGenerator, x: Any, *more: Any, **options: Any) -> Any:
    if not isinstance(x, Operand):
        return NotImplemented
    if not x.ndim:
        raise InvalidTypeError("A tensor of rank 0 cannot be shuffled.")
    x[...] = _permutation(generator, x, *more, **options)  # type: ignore[index]
    return None


def _axis_for(generator: HostGenerator, axis: Any = None) -> int:
    if axis is not None and isinstance(generator, np.random.RandomState):
        raise InvalidTypeError("Only a Generator takes an `axis`.")
    return 0 if axis is None else integer(axis, "axis")


def _choice(
    generator: HostGenerator, a: Any, size: Any = None, replace: bool = True, p: Any = None, *more: Any, **options: Any
) -> Any:
    if isinstance(a, Operand) and a.ndim:
        axis = _axis_for(generator, more[0] if more else options.pop("axis", None))
        if a.ndim > 1 and isinstance(generator, np.random.RandomState):
            raise InvalidArgumentError(f"`a` must have one dimension, but its shape is {a.shape}.")
        indices = draw(generator, "choice", a.shape[axis], size, replace, p, *(0, *more[1:]) * bool(more), **options)
        return take(a, indices, axis=axis)
    if more or options or not isinstance(a, int | np.integer | Operand):
        return NotImplemented
    parameters = [np.int64(integer(a, "a")), np.bool_(replace), *([] if p is None else [array_like(p)])]
    indices = _on_worker(generator, "choice", () if size is None else integers(size, "size"), parameters, dtypes.INT64)
    return int(indices) if size is None and indices is not NotImplemented else indices


def _by_shape(name: str) -> Callable[..., Any]:
    return lambda generator, *shape: draw(generator, name, shape) if shape else _on_client(generator, name)


_SPECIAL: dict[str, Callable[..., Any]] = {
    "choice": _choice,
    "permutation": _permutation,
    "rand": _by_shape("random"),
    "randn": _by_shape("standard_normal"),
    "random_sample": lambda generator, size=None: draw(generator, "random", size),
    "shuffle": _shuffle,
}


def _draws_of(kind: type) -> list[str]:
    public = [name for name, member in vars(kind).items() if callable(member) and not name.startswith("_")]
    return [name for name in public if name not in _NOT_DRAWS]


def _drawing_tensors(subclass: T) -> T:
    """Overrides each draw. Libraries that are handed the generator, and NumPy's own methods, still get arrays."""

    def override(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if callsite.is_library_code(sys._getframe(1)) and not (args and isinstance(args[0], Operand)):
                return original(self, *args, **kwargs)
            return draw(self, name, *args, **kwargs)

        return method

    (base,) = subclass.__bases__
    for name in _draws_of(base):
        setattr(subclass, name, override(name, getattr(base, name)))
    return subclass


@_drawing_tensors
class Generator(np.random.Generator):
    """NumPy's `Generator`, whose arrays are tensors."""

    __module__ = _PUBLIC_MODULE

    def __reduce__(self) -> Any:
        return type(self), (self.bit_generator,)


@_drawing_tensors
class RandomState(np.random.RandomState):
    """NumPy's `RandomState`, whose arrays are tensors."""

    __module__ = _PUBLIC_MODULE

    def __reduce__(self) -> Any:
        return type(self), (self._bit_generator,), self.get_state(legacy=False)


@functools.wraps(np.random.default_rng)
def default_rng(seed: Any = None) -> Generator:
    return seed if isinstance(seed, Generator) else Generator(call_on_arrays(np.random.default_rng, seed).bit_generator)


def global_draw(original: Any) -> Any:
    """What stands for a member of `numpy.random`. Its draws are methods of one hidden `RandomState`."""
    name = getattr(original, "__name__", "")
    if name in SEEDED:
        return stand_in(name, _PUBLIC_MODULE)
    name = "random" if name in ("ranf", "sample") else name
    if name not in _draws_of(np.random.RandomState):
        return original
    hidden: Any = np.random.rand
    return functools.update_wrapper(functools.partial(draw, hidden.__self__, name), original)
