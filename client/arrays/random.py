"""The `random` extension: NumPy's `Generator`, drawing on workers. Equal seeds give equal values, but not NumPy's."""

import copy
import weakref
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from teletensor.client.arrays.arguments import Array, Ints, array_like, home_of, integer, integers, placed
from teletensor.client.arrays.calls import call
from teletensor.client.arrays.elementwise import exp, sqrt, weak_or_array
from teletensor.client.arrays.linalg import eigh
from teletensor.client.arrays.manipulation import broadcast_shapes
from teletensor.client.arrays.searching import take
from teletensor.client.arrays.seeds import Seed, SeedStream
from teletensor.client.dispatch.placer import DeviceLike
from teletensor.client.tensor.interpreter import TRACE
from teletensor.client.tensor.operand import Operand
from teletensor.client.tensor.results import sealed
from teletensor.client.tensor.scalars import scalar_if
from teletensor.client.tensor.tensor import TensorBase
from teletensor.client.tensor.values import WEAK_TYPES
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.specs import Shape

Size = Ints | None
Where = DeviceLike | None


class Generator:
    """Parameters may be tensors, and broadcast. A draw without a `size` or such parameters is a 0-d tensor.

    Values are made on `device`, else where the scope says, else next to a tensor among the parameters. The state stays
    on the client, so a generator can be pickled and copied, and works in any session.
    """

    def __init__(self, seed: Seed = None) -> None:
        self.seeds = SeedStream(seed)
        if trace := TRACE.get():
            trace.generators.append(weakref.ref(self))

    @property
    def bit_generator(self) -> SeedStream:
        """As in NumPy, its `state` can be saved and assigned."""
        return self.seeds

    def __copy__(self) -> Self:
        return copy.deepcopy(self)

    def random(self, size: Size = None, dtype: Any = None, *, device: Where = None) -> Array:
        return self._draw("StatelessRandomUniform", _shape(size), device, dtype=_float(dtype))

    def standard_normal(self, size: Size = None, dtype: Any = None, *, device: Where = None) -> Array:
        return self._draw("StatelessRandomNormal", _shape(size), device, dtype=_float(dtype))

    def uniform(
        self, low: Array = 0.0, high: Array = 1.0, size: Size = None, *, dtype: Any = None, device: Where = None
    ) -> Array:
        standard = self.random(_shape(size, low, high), dtype, device=_place(device, low, high))
        return _stretched(standard, low, weak_or_array(high) - weak_or_array(low))

    def normal(
        self, loc: Array = 0.0, scale: Array = 1.0, size: Size = None, *, dtype: Any = None, device: Where = None
    ) -> Array:
        standard = self.standard_normal(_shape(size, loc, scale), dtype, device=_place(device, loc, scale))
        return _stretched(standard, loc, _scale(scale))

    def lognormal(
        self, mean: Array = 0.0, sigma: Array = 1.0, size: Size = None, *, dtype: Any = None, device: Where = None
    ) -> Array:
        with placed(device):
            return exp(self.normal(mean, sigma, size, dtype=dtype))

    def multivariate_normal(
        self, mean: Array, cov: Array, size: Size = None, *, dtype: Any = None, device: Where = None
    ) -> Array:
        """Reads the lower triangle of `cov`, and takes a negative eigenvalue as zero."""
        mean, cov = array_like(mean), array_like(cov)
        if mean.ndim != 1 or cov.shape != mean.shape * 2:
            raise InvalidArgumentError(f"A mean of shape {mean.shape} does not go with a covariance of {cov.shape}.")
        with placed(_place(device, mean, cov)):
            standard = self.standard_normal(_shape(size) + mean.shape, dtype)
            variances, directions = eigh(cov)
            factor = directions * sqrt(variances * (variances > 0))
            return _stretched(standard @ factor.mT.astype(standard.dtype, copy=False), mean, 1)

    def laplace(
        self, loc: Array = 0.0, scale: Array = 1.0, size: Size = None, *, dtype: Any = None, device: Where = None
    ) -> Array:
        return self._sample("laplace", [], size, _float(dtype), device, loc, scale)

    def gumbel(
        self, loc: Array = 0.0, scale: Array = 1.0, size: Size = None, *, dtype: Any = None, device: Where = None
    ) -> Array:
        return self._sample("gumbel", [], size, _float(dtype), device, loc, scale)

    def exponential(self, scale: Array = 1.0, size: Size = None, *, dtype: Any = None, device: Where = None) -> Array:
        return self._sample("standard_exponential", [], size, _float(dtype), device, scale=scale)

    def gamma(
        self, shape: Array, scale: Array = 1.0, size: Size = None, *, dtype: Any = None, device: Where = None
    ) -> Array:
        return self._sample("standard_gamma", [shape], size, _float(dtype), device, scale=scale)

    def chisquare(self, df: Array, size: Size = None, *, dtype: Any = None, device: Where = None) -> Array:
        return self._sample("chisquare", [df], size, _float(dtype), device)

    def beta(self, a: Array, b: Array, size: Size = None, *, dtype: Any = None, device: Where = None) -> Array:
        return self._sample("beta", [a, b], size, _float(dtype), device)

    def standard_t(self, df: Array, size: Size = None, *, dtype: Any = None, device: Where = None) -> Array:
        return self._sample("standard_t", [df], size, _float(dtype), device)

    def binomial(self, n: Array, p: Array, size: Size = None, *, dtype: Any = "int64", device: Where = None) -> Array:
        return self._sample("binomial", [n, p], size, dtype, device)

    def geometric(self, p: Array, size: Size = None, *, dtype: Any = "int64", device: Where = None) -> Array:
        return self._sample("geometric", [p], size, dtype, device)

    def poisson(self, lam: Array = 1.0, size: Size = None, *, dtype: Any = "int64", device: Where = None) -> Array:
        return self._sample("poisson", [lam], size, dtype, device)

    def integers(
        self,
        low: Array,
        high: Array = None,
        size: Size = None,
        dtype: Any = "int64",
        endpoint: bool = False,
        *,
        device: Where = None,
    ) -> Array:
        low, high = (0, low) if high is None else (low, high)
        if type(high) is int and not endpoint:  # No dtype holds 2 ** 64.
            high, endpoint = high - 1, True
        if type(low) is int and type(high) is int and low > high:
            raise InvalidArgumentError(f"There is no integer from {low} to {high}.")
        shape, device = _shape(size, low, high), _place(device, low, high)
        bounds = array_like(low), array_like(high)
        return self._draw("ArrayRandomIntegers", shape, device, *bounds, dtype=dtype, endpoint=bool(endpoint))

    def choice(
        self, a: Array, size: Size = None, replace: bool = True, p: Array = None, axis: int = 0, *, device: Where = None
    ) -> Array:
        """Items of `a` along `axis`, or integers below `a` if it is one."""
        a, chances = array_like(a), [] if p is None else [_probabilities(p)]
        count = np.int64(a.shape[axis] if a.ndim else integer(a, "a"))
        with placed(_place(device, a, p)):
            indices = self._draw("ArrayRandomChoice", _shape(size), None, count, chances, replace=bool(replace))
            return take(a, indices, axis=axis) if a.ndim else indices

    def permutation(self, x: Array, axis: int = 0, *, device: Where = None) -> Array:
        x = array_like(x)
        return self.choice(x, x.shape[axis] if x.ndim else integer(x, "x"), False, axis=axis, device=device)

    def shuffle(self, x: Array, axis: int = 0) -> None:
        if not isinstance(x, TensorBase) or not x.ndim:
            raise InvalidTypeError(f"shuffle writes to a tensor with at least one axis, not to {x!r:.80}.")
        x[...] = self.permutation(x, axis, device=x.device)

    def spawn(self, n_children: int) -> list["Generator"]:
        """Generators whose values are independent of this one's and of each other's."""
        return [Generator(child) for child in self.seeds.spawn(n_children)]

    def _sample(
        self,
        name: str,
        parameters: list[Array],
        size: Size,
        dtype: Any,
        device: Where,
        loc: Array = 0,
        scale: Array = 1,
    ) -> Array:
        shape, device = _shape(size, *parameters, loc, scale), _place(device, *parameters, loc, scale)
        inputs = [array_like(parameter).astype(dtypes.FLOAT64, copy=False) for parameter in parameters]
        standard = self._draw("ArrayRandom", shape, device, inputs, distribution=name, dtype=dtype)
        return _stretched(standard, loc, _scale(scale))

    def _draw(self, op_type: str, shape: Shape, device: Where, *inputs: Any, **attrs: Any) -> Array:
        return call(op_type, shape, self.seeds.next(device), *inputs, device=device, **attrs)


def default_rng(seed: Seed | Generator = None) -> Generator:
    return seed if isinstance(seed, Generator) else Generator(seed)


_DEFAULT = Generator()
random, standard_normal = _DEFAULT.random, _DEFAULT.standard_normal
uniform, normal = _DEFAULT.uniform, _DEFAULT.normal
choice, permutation, shuffle = _DEFAULT.choice, _DEFAULT.permutation, _DEFAULT.shuffle
randint = _DEFAULT.integers


def seed(seed: Seed = None) -> None:
    """Restarts the generator behind this module's functions."""
    _DEFAULT.seeds.restart(seed)


def get_state() -> dict[str, Any]:
    """The state of the generator behind this module's functions."""
    return _DEFAULT.seeds.state


def set_state(state: Mapping[str, Any]) -> None:
    _DEFAULT.seeds.state = state


def rand(*shape: int, dtype: Any = None, device: Where = None) -> Array:
    return random(shape, dtype, device=device)


def randn(*shape: int, dtype: Any = None, device: Where = None) -> Array:
    return standard_normal(shape, dtype, device=device)


def _shape(size: Size, *parameters: Array) -> Shape:
    shapes = [array_like(item).shape for item in parameters if type(item) not in WEAK_TYPES]
    needed = broadcast_shapes(*shapes) if shapes else ()
    shape = needed if size is None else integers(size, "size")
    if needed and broadcast_shapes(shape, needed) != shape:
        raise InvalidArgumentError(f"Parameters of shape {needed} do not fit size {shape}.")
    return shape


def _place(device: Where, *parameters: Array) -> Where:
    return device or next((home_of(item) for item in parameters if isinstance(item, Operand)), None)


def _float(dtype: Any) -> Any:
    if dtype is not None and dtypes.as_dtype(dtype) not in dtypes.FLOATS:
        raise InvalidTypeError(f"These values are real floats, not {dtypes.as_dtype(dtype)}.")
    return dtypes.FLOAT64 if dtype is None else dtype


def _probabilities(p: Array) -> Array:
    """The probabilities of a choice. As in NumPy, their sum may differ from 1 by their dtype's rounding."""
    p = array_like(p)
    return p if p.dtype in dtypes.FLOATS else p.astype(dtypes.FLOAT64)


def _scale(scale: Array) -> Array:
    """Checked only on the host: a tensor's sign would cost a round trip."""
    if not isinstance(scale, Operand) and (scale < 0 if type(scale) is float else np.any(np.less(scale, 0))):
        raise InvalidArgumentError("A scale must not be negative.")
    return scale


def _stretched(standard: Array, loc: Array, scale: Array) -> Array:
    """Scales and shifts draws by ops, so gradients reach `loc` and `scale`. In place, to keep dtype and device."""
    standard = scalar_if(False, standard)
    if not (type(scale) in WEAK_TYPES and scale == 1):
        standard *= scale
    if not (type(loc) in WEAK_TYPES and loc == 0):
        standard += loc
    return scalar_if(True, sealed(standard))
