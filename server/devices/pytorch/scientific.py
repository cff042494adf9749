"""Fourier transforms, and those of SciPy's special functions that torch also has."""

import functools

import torch

from teletensor.common.ops.registry import Namespace
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.devices.pytorch.storage_types import require_kind

_IN_ANY_PRECISION = frozenset({"erf", "erfc", "exp2", "expit", "sinc"})
# SciPy works in double precision, and these need it to agree.
_IN_DOUBLE_PRECISION = frozenset(
    "entr erfcx erfinv gammaln i0e i1e log_ndtr logit ndtri psi xlog1py xlogy".split()  # noqa: SIM905
)


def special_function(xp: Namespace, function: str, *inputs: TorchArray) -> TorchArray:
    require_kind(inputs[0].dtype, "f")
    if function not in _IN_ANY_PRECISION and function not in _IN_DOUBLE_PRECISION:
        raise NotImplementedError
    tensors = (x.tensor.double() if function in _IN_DOUBLE_PRECISION else x.tensor for x in inputs)
    first = inputs[0].tensor
    result = getattr(torch.special, function)(*tensors).to(first.dtype)
    return inputs[0].like(torch.where(first.isinf(), first, result) if function == "gammaln" else result)


def erf(xp: Namespace, x: TorchArray) -> TorchArray:
    return special_function(xp, "erf", x)


def _transform(function: str, xp: Namespace, x: TorchArray, *, n: int | None, axis: int, norm: str) -> TorchArray:
    return TorchArray(xp, getattr(torch.fft, function)(x.tensor, n, axis, norm).resolve_conj())


TRANSFORMS = {name: functools.partial(_transform, name) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")}
