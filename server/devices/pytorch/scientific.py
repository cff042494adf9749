"""Fourier transforms, and those of SciPy's special functions that torch also has."""

import functools

import torch

from teletensor.common.ops.families.fourier import TO_REAL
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
    terms = _with_real_ends(x.tensor, n, axis) if function in TO_REAL and x.dtype.kind == "c" else x.tensor
    return TorchArray(xp, getattr(torch.fft, function)(terms, n, axis, norm).resolve_conj())


def _with_real_ends(spectrum: torch.Tensor, n: int | None, axis: int) -> torch.Tensor:
    """NumPy ignores the imaginary parts of the first and the Nyquist term. For some lengths, cuFFT does not."""
    points, spectrum = n or 2 * (spectrum.shape[axis] - 1), spectrum.clone()
    parts = spectrum.imag.movedim(axis, 0)
    parts[:1] = 0
    if points % 2 == 0:
        parts[points // 2 : points // 2 + 1] = 0
    return spectrum


TRANSFORMS = {name: functools.partial(_transform, name) for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")}
