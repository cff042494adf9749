"""Layouts and constants, as `PytorchValue` messages."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.protos.pytorch_pb2 import PytorchValue

INT64_RANGE = range(-(2**63), 2**63)
NUMPY_DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}

_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format)
_CONSTANTS = {name: value for name, value in vars(torch).items() if isinstance(value, _CONSTANT_TYPES)}


class Layout(NamedTuple):
    """How a tensor reads its memory, apart from its offset. Torch conjugates and negates lazily, by two flags."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conjugated: bool = False
    is_negated: bool = False

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg())

    @classmethod
    def row_major(cls, dtype: torch.dtype, shape: Sequence[int]) -> Self:
        strides = itertools.accumulate(reversed(shape), lambda stride, size: stride * max(size, 1), initial=1)
        return cls(dtype, tuple(shape), tuple(strides)[-2::-1])

    @classmethod
    def from_proto(cls, message: PytorchValue.Layout) -> Self:
        shape, strides = tuple(message.shape), tuple(message.strides)
        if len(shape) != len(strides) or min(shape + strides, default=0) < 0:
            raise InvalidArgumentError("a layout's shape and strides must be equally long, and not negative")
        return cls(dtype_named(message.dtype), shape, strides, message.is_conjugated, message.is_negated)

    def to_proto(self) -> PytorchValue.Layout:
        return PytorchValue.Layout(
            dtype=name_of(self.dtype),
            shape=self.shape,
            strides=self.strides,
            is_conjugated=self.is_conjugated,
            is_negated=self.is_negated,
        )

    @property
    def nbytes(self) -> int:
        """From its first element to its last."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * int(self.dtype.itemsize)

    def empty(self, device: Any) -> torch.Tensor:
        return self.flagged(torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device))

    def flagged(self, tensor: torch.Tensor) -> torch.Tensor:
        """Gives the two flags to a tensor that has neither."""
        if self.is_conjugated:
            torch._C._set_conj(tensor, True)
        if self.is_negated:
            torch._C._set_neg(tensor, True)
        return tensor


def bytes_in(dense: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor as a vector of bytes. `view(-1)` may keep an odd stride for a single element."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def name_of(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := _CONSTANTS.get(name), torch.dtype):
        raise InvalidArgumentError(f"torch {torch.__version__} has no dtype {name!r:.80}")
    return dtype


def encode_constant(value: Any) -> PytorchValue:
    match value:
        case None:
            return PytorchValue()
        case bool():
            return PytorchValue(boolean=value)
        case int():
            return PytorchValue(integer=value) if value in INT64_RANGE else PytorchValue(large_integer=value)
        case float():
            return PytorchValue(real=value)
        case complex():
            return PytorchValue(complex=PytorchValue.Complex(real=value.real, imaginary=value.imag))
        case str():
            return PytorchValue(text=value)
        case _ if isinstance(value, _CONSTANT_TYPES):
            return PytorchValue(constant=name_of(value))
    raise InvalidTypeError(f"a {type(value).__name__} cannot pass between a client and a worker")


def decode_constant(message: PytorchValue) -> Any:
    match kind := message.WhichOneof("kind"):
        case None:
            return None
        case "boolean" | "integer" | "large_integer" | "real" | "text":
            return getattr(message, kind)
        case "complex":
            return complex(message.complex.real, message.complex.imaginary)
        case "constant" if message.constant in _CONSTANTS:
            return _CONSTANTS[message.constant]
        case "constant":
            raise InvalidArgumentError(f"torch {torch.__version__} has no constant {message.constant!r:.80}")
    raise InvalidArgumentError(f"a value of the kind `{kind}` does not belong here")


def encode_list(items: list[PytorchValue]) -> PytorchValue:
    return PytorchValue(list=PytorchValue.List(items=items))
