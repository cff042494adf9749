"""`torch.autocast("tele")`, with CUDA's policy. A test holds these lists to the operators that CUDA's has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from teletensor.client.pytorch.devices import NAME
from teletensor.client.pytorch.fused import RECURRENT
from teletensor.client.pytorch.mirrors import is_tele
from teletensor.common.errors import OperatorError
from teletensor.common.pytorch.schemas import Schema, schema_of, tensors_in

IN_LOWER_PRECISION = """
    _convolution _convolution.deprecated _thnn_fused_gru_cell _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm
    chain_matmul conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell
    rnn_tanh_cell scaled_dot_product_attention
""".split()
IN_FLOAT32 = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss
    cosine_similarity dist erfinv exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss huber_loss kl_div
    l1_loss layer_norm log log10 log1p log2 logsumexp margin_ranking_loss mse_loss multi_margin_loss
    multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim nuclear_norm
    nuclear_norm.dim pdist poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor reciprocal renorm rms_norm
    rsqrt sinh smooth_l1_loss soft_margin_loss softplus tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d
    upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
""".split()
GIVING_FLOAT32 = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int prod prod.dim_int
    softmax.int sum sum.dim_IntList
""".split()
IN_WIDEST = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot".split()

_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)

_Policy = Callable[[Schema, Sequence[Any], dict[str, Any]], Any]


def _is_eligible(value: Any) -> bool:
    return is_tele(value) and value.is_floating_point() and value.dtype is not torch.float64


def _call_in(dtype: torch.dtype, schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(cast, value))
        return value.to(dtype) if _is_eligible(value) else value

    return schema.overload(*map(cast, args), **kwargs)


def _in_lower_precision(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _call_in(torch.get_autocast_dtype(NAME), schema, args, kwargs)


def _in_widest(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    lower = torch.get_autocast_dtype(NAME)
    is_wide = any(tensor.dtype is not lower for tensor in tensors_in(args) if _is_eligible(tensor))
    return _call_in(torch.float32 if is_wide else lower, schema, args, kwargs)


def _giving_float32(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    position = schema.positions["dtype"]
    if _is_eligible(args[0]) and schema.argument(position, args, kwargs) is None:
        return schema.overload(*args[:position], **kwargs | {"dtype": torch.float32})
    return schema.overload(*args, **kwargs)


def _refused(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    raise OperatorError(
        "binary_cross_entropy and BCELoss are unsafe to autocast. Give the logits to "
        "binary_cross_entropy_with_logits or BCEWithLogitsLoss instead."
    )


def _kernel(policy: _Policy, name: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_KEY):
            return policy(schema_of(f"aten::{name}"), args, kwargs)

    return kernel


_POLICIES: list[tuple[_Policy, Sequence[str]]] = [
    (_in_lower_precision, IN_LOWER_PRECISION + RECURRENT),
    (functools.partial(_call_in, torch.float32), IN_FLOAT32),
    (_giving_float32, GIVING_FLOAT32),
    (_in_widest, IN_WIDEST),
    (_refused, ["binary_cross_entropy"]),
]
KERNELS = {name: _kernel(policy, name) for policy, names in _POLICIES for name in names}
