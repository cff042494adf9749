"""Matrix products, solvers and factorisations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from teletensor.common.dtypes import BFLOAT16, DType, HostArray
from teletensor.common.errors import LinAlgError
from teletensor.common.ops.registry import Namespace
from teletensor.server.devices.numpy import NUMPY
from teletensor.server.devices.pytorch.arrays import TorchArray
from teletensor.server.devices.pytorch.storage_types import BITS_OF_WIDTH, require_kind


def matmul(xp: Namespace, x: TorchArray, y: TorchArray, out: TorchArray | None = None) -> TorchArray:
    require_kind(x.dtype, "fc")  # CUDA has no product of integers.
    product = x.like(torch.matmul(x.tensor, y.tensor))
    if out is not None:
        out[...] = product
    return product


def half_matmul(xp: Namespace, x: TorchArray, y: TorchArray) -> Any:
    """Torch accumulates in float32 by itself, but does not mix dtypes."""
    is_mixed = x.dtype != y.dtype
    if x.tensor.is_cpu and x.size and y.size and (is_mixed or not _has_cpu_kernel(x.dtype)):
        return xp.asarray(NUMPY.half_matmul(*map(_shared_with_numpy, (x, y))))
    return TorchArray(xp, torch.matmul(x.tensor.float(), y.tensor.float())) if is_mixed else matmul(xp, x, y)


@functools.cache
def _has_cpu_kernel(dtype: DType) -> bool:
    """Where oneDNN lacks the processor's instructions, torch's plain loops take up to 30 times as long as NumPy's."""
    name = "_is_mkldnn_bf16_supported" if dtype == BFLOAT16 else "_is_mkldnn_fp16_supported"
    return bool(getattr(torch.ops.mkldnn, name, bool)())


def _shared_with_numpy(x: TorchArray) -> HostArray:
    bits: HostArray = x.tensor.view(BITS_OF_WIDTH[x.dtype.itemsize]).numpy()
    return bits.view(x.dtype)


def vecdot(xp: Namespace, x: TorchArray, y: TorchArray) -> TorchArray:
    return x.like((x.tensor.conj() * y.tensor).sum(-1))


def cholesky_or_nan(xp: Namespace, matrices: TorchArray) -> TorchArray:
    if not matrices.size:  # Torch would allocate a status per matrix, and an empty batch can be huge.
        return matrices
    factors, status = torch.linalg.cholesky_ex(matrices.tensor)
    return matrices.like(factors.masked_fill_(status[..., None, None] != 0, math.nan).tril_())


def inverse(xp: Namespace, matrices: TorchArray) -> TorchArray:
    return _unless_singular(xp, *torch.linalg.inv_ex(matrices.tensor)) if matrices.size else matrices


def solve(xp: Namespace, matrices: TorchArray, rhs: TorchArray) -> TorchArray:
    # With one axis fewer than the matrices, torch could take the right-hand sides for a batch of vectors.
    sides = rhs.tensor[(None,) * (matrices.ndim - rhs.ndim)]
    return _unless_singular(xp, *torch.linalg.solve_ex(matrices.tensor, sides))


def solve_triangular(xp: Namespace, matrices: TorchArray, rhs: TorchArray, *, lower: bool) -> TorchArray:
    return _array(xp, torch.linalg.solve_triangular(matrices.tensor, rhs.tensor, upper=not lower))


def factorize(xp: Namespace, function: str, matrices: TorchArray, **options: Any) -> Any:
    """Leaves inputs that may fail to NumPy, since the libraries differ in how they fail, and some never return."""
    if function in ("eig", "eigvals") or not xp.all(xp.isfinite(matrices)):
        raise NotImplementedError
    given = {name: it.tensor if isinstance(it, TorchArray) else it for name, it in options.items()}
    try:
        result = getattr(torch.linalg, function)(matrices.tensor, **given)
    except torch.linalg.LinAlgError:
        raise NotImplementedError from None
    return [_array(xp, part) for part in result] if isinstance(result, tuple) else _array(xp, result)


def _diagonal(xp: Namespace, x: TorchArray, offset: int = 0) -> TorchArray:
    return x.like(x.tensor.diagonal(offset, -2, -1))


def _unless_singular(xp: Namespace, result: torch.Tensor, status: torch.Tensor) -> TorchArray:
    if xp.any(TorchArray(xp, status)):
        raise LinAlgError("the matrix is not invertible")
    return _array(xp, result)


def _array(xp: Namespace, tensor: torch.Tensor) -> TorchArray:
    """Applies torch's lazy conjugation and negation, which a view of the bytes would miss."""
    return TorchArray(xp, tensor.resolve_conj().resolve_neg())


STANDARD: dict[str, Callable[..., Any]] = {
    "det": lambda xp, x: _array(xp, torch.linalg.det(x.tensor)),
    "diagonal": _diagonal,
    "slogdet": lambda xp, x: [_array(xp, part) for part in torch.linalg.slogdet(x.tensor)],
}
