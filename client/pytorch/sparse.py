"""As much of sparse COO tensors as sparse gradients and their optimizers need.

Such a tensor is a pair of dense ones on the device. Torch's own code keeps the pair, and the arithmetic here is in
dense operators.
"""

from collections.abc import Callable
from typing import Any

import torch

from teletensor.client.pytorch.devices import defaulting_to
from teletensor.client.pytorch.operators import Operator
from teletensor.client.pytorch.scratch import building
from teletensor.client.pytorch.views import as_on_cpu
from teletensor.common.pytorch.schemas import schema_of

_KEPT_BY_TORCH = """
    _coalesced_ _dimI _dimV _indices _nnz _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _values
    copy_ copy_sparse_to_sparse_ clone dense_dim empty.memory_format empty_like indices is_coalesced resize_as_sparse_
    sparse_dim sparse_resize_ sparse_resize_and_clear_ values zero_
""".split()
_BAG_GRADIENT = schema_of("aten::_embedding_bag_backward")
_bag_gradient_there, _bag_gradient_in_parts = Operator(_BAG_GRADIENT).run, as_on_cpu("_embedding_bag_backward")


def _on_its_device(kernel: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        return defaulting_to(kwargs.get("device") or args[0].device, kernel, *args, **kwargs)

    return run


def _sparse(like: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, is_coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, like.shape, is_coalesced=is_coalesced, check_invariants=False)


def _coalesce(tensor: torch.Tensor) -> torch.Tensor:
    indices, values = tensor._indices(), tensor._values()
    distinct, places = indices.unique(dim=1, return_inverse=True)
    sums = values.new_zeros(distinct.shape[1], *values.shape[1:]).index_add_(0, places, values)
    return _sparse(tensor, distinct, sums, True)


def _add(first: torch.Tensor, second: torch.Tensor, alpha: Any = 1) -> torch.Tensor:
    if not first.is_sparse:
        return _add_in_place(first.to(torch.result_type(first, second), copy=True), second, alpha)
    _check_operands(first, second)
    indices = torch.cat([first._indices(), second._indices()], 1)
    return _sparse(first, indices, torch.cat([first._values(), second._values() * alpha]), False)


def _add_in_place(first: torch.Tensor, second: torch.Tensor, alpha: Any = 1) -> torch.Tensor:
    if first.is_sparse:
        return first.copy_(_add(first, second, alpha).coalesce())
    _check_operands(first, second)
    return first.index_put_(tuple(second._indices()), (second._values() * alpha).to(first.dtype), accumulate=True)


def _check_operands(first: torch.Tensor, second: torch.Tensor) -> None:
    if not second.is_sparse or first.shape != second.shape:
        raise RuntimeError("The second operand of a sparse sum must be sparse, and have the shape of the first.")


def _mask(tensor: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return _sparse(mask, mask._indices().clone(), tensor.to_dense()[tuple(mask._indices())], mask.is_coalesced())


def _to_dense(tensor: torch.Tensor, dtype: torch.dtype | None = None, masked_grad: bool | None = None) -> torch.Tensor:
    return _add_in_place(torch.zeros(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device), tensor)


def _to_sparse(tensor: torch.Tensor, sparse_dim: int | None = None, **layout: Any) -> torch.Tensor:
    if layout.get("layout") not in (None, torch.sparse_coo):
        raise NotImplementedError("The tele device has no compressed sparse layouts.")
    is_stored = (tensor != 0).unsqueeze(-1).flatten(tensor.ndim if sparse_dim is None else sparse_dim).any(-1)
    return _sparse(tensor, is_stored.nonzero().T, tensor[is_stored], True)


def _bag_gradient(*args: Any) -> Any:
    """A worker gives only dense results. Torch's kernel builds a sparse gradient from other operators."""
    if args[_BAG_GRADIENT.positions["sparse"]]:
        return building(_bag_gradient_in_parts, *args)
    return _bag_gradient_there(*args)


def _scaling(name: str) -> dict[str, Callable[..., Any]]:
    def in_place(tensor: torch.Tensor, factor: Any) -> torch.Tensor:
        if not tensor.is_sparse or (isinstance(factor, torch.Tensor) and factor.ndim):
            raise NotImplementedError(f"On the tele device, a sparse tensor takes `{name}` only with a number.")
        getattr(tensor._values(), f"{name}_")(factor)
        return tensor

    ways = {f"{name}_": in_place, name: lambda tensor, factor: in_place(tensor.clone(), factor)}
    return {f"{way}.{overload}": kernel for way, kernel in ways.items() for overload in ("Tensor", "Scalar")}


KERNELS: dict[str, Callable[..., Any]] = {
    **{name: _on_its_device(as_on_cpu(name, "SparseCPU")) for name in _KEPT_BY_TORCH},
    **_scaling("mul"),
    **_scaling("div"),
    "_coalesce": _coalesce,
    "_to_dense": _to_dense,
    "add.Tensor": _add,
    "add_.Tensor": _add_in_place,
    "neg": lambda tensor: tensor * -1,
    "sparse_mask": _mask,
}
# These make sparse tensors from dense ones.
DENSE_KERNELS: dict[str, Callable[..., Any]] = {
    "_embedding_bag_backward": _bag_gradient,
    "_to_sparse": _to_sparse,
    "_to_sparse.sparse_dim": _to_sparse,
}
