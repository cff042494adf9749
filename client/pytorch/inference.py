"""Predicts the layouts of an operator's results, so that the client need not wait for them.

Torch's meta device knows most. Where it fails, the worker is asked, and gives either the results or the kernel's own
error. So a call that would raise at once on CUDA does here too.
"""

from collections.abc import Sequence
from typing import Any

import torch

from teletensor.client.pytorch import rules
from teletensor.client.pytorch.mirrors import is_tele
from teletensor.client.pytorch.plans import Prediction, layouts_of
from teletensor.common.pytorch.schemas import OBSERVER, Schema, tensors_in
from teletensor.common.pytorch.values import Layout, name_of

ASK = Prediction(None)

_META = torch.device("meta")
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_BATCH_NORMS = ("batch_norm", "native_batch_norm", "_native_batch_norm_legit")
_COMPARISONS = ("eq", "ge", "gt", "isin", "le", "lt", "ne")
_HALVES = (torch.float16, torch.bfloat16)
# What these save for their backward pass differs between devices. The worker is asked once per signature.
_DEVICE_DEPENDENT = ("_batch_norm", "_embedding_bag", "log_sigmoid_forward")
_DEVICE_DEPENDENT_IN_HALF = ("native_layer_norm", "native_group_norm", "_weight_norm_interface", "_fused_rms_norm")


def predict(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Prediction:
    if schema.base_name == "_assert_async":
        return Prediction(())
    gives_tensors = schema.written or any("Tensor" in str(it.type) for it in schema.returns)
    if not gives_tensors or depends_on_device(schema, args):
        return ASK
    if schema.base_name == OBSERVER and not all(out.numel() for out in schema.tensors_at(schema.outs, args, kwargs)):
        return ASK
    if layout := rules.result_of(schema, args, kwargs):
        return Prediction((layout,))
    meta_args, meta_kwargs = _on_meta(args), {name: _on_meta(value) for name, value in kwargs.items()}
    try:
        results = schema.new_results(schema.overload(*meta_args, **meta_kwargs))
        layouts = layouts_of(_as_on_real_devices(schema.base_name, args, results))
    except Exception as error:
        is_in_place = not schema.outs and None not in schema.sources
        return Prediction(()) if is_in_place and schema.written and isinstance(error, NotImplementedError) else ASK
    in_place = [position for position in schema.written if position not in schema.outs]
    if _changed(schema, in_place, args, kwargs, meta_args, meta_kwargs):
        return ASK
    resized = _changed(schema, schema.outs, args, kwargs, meta_args, meta_kwargs)
    return Prediction(layouts, resized, _default_dtype_in(schema, results, [*args, *kwargs.values()]))


def depends_on_device(schema: Schema, args: Sequence[Any]) -> bool:
    name = schema.base_name
    if name.endswith("backward") or schema.outs:
        return False
    if name == "native_batch_norm" and args[schema.positions["training"]]:
        return args[0].dtype in _HALVES
    return any(part in name for part in _DEVICE_DEPENDENT) or (
        name in _DEVICE_DEPENDENT_IN_HALF and args[0].dtype in _HALVES
    )


def _as_on_real_devices(name: str, args: Sequence[Any], results: list[Any]) -> list[Any]:
    """Corrects the orders of dimensions in which the meta device differs from both the CPU and CUDA."""
    if name in ("convolution", "convolution_backward"):
        return _follow_channels_last(args, results)
    if name in _BATCH_NORMS:
        return _follow_channels_last(args[:1], [result.contiguous() for result in results])
    return [result.contiguous() for result in results] if name in ("normal", "rrelu_with_noise") else results


def _follow_channels_last(args: Sequence[Any], results: list[Any]) -> list[Any]:
    """Makes the results channels-last if one of these arguments is."""
    images = [tensor for tensor in tensors_in(args) if tensor.ndim in _CHANNELS_LAST and not tensor.is_contiguous()]
    if not any(image.is_contiguous(memory_format=_CHANNELS_LAST[image.ndim]) for image in images):
        return results
    return [
        it.contiguous(memory_format=_CHANNELS_LAST[it.ndim]) if it is not None and it.ndim in _CHANNELS_LAST else it
        for it in results
    ]


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_on_meta, value))
    if is_tele(value) or (isinstance(value, torch.Tensor) and not value.ndim):
        return Layout.of(value).empty(_META)
    if isinstance(value, torch.device):
        return _META
    return None if isinstance(value, torch._C.Generator) else value


def _changed(
    schema: Schema, positions: Sequence[int], args: Any, kwargs: Any, meta_args: Any, meta_kwargs: Any
) -> tuple[tuple[int, Layout], ...]:
    """The tensors at these positions to which the operator has given another shape."""
    before, after = schema.tensors_at(positions, args, kwargs), schema.tensors_at(positions, meta_args, meta_kwargs)
    pairs = enumerate(zip(before, after, strict=True))
    return tuple((number, Layout.of(new)) for number, (old, new) in pairs if old.shape != new.shape)


def _default_dtype_in(schema: Schema, results: Sequence[Any], arguments: Sequence[Any]) -> str:
    """A worker's default dtype is float32. So it must be told when integers are promoted to another."""
    if torch.get_default_dtype() is torch.float32 or any(isinstance(value, torch.dtype) for value in arguments):
        return ""
    given, made = ([it.dtype for it in tensors_in(values) if _is_inexact(it)] for values in (arguments, results))
    if schema.base_name in _COMPARISONS and float in map(type, arguments):
        made = [torch.get_default_dtype()]
    return name_of(made[0]) if made and not given else ""


def _is_inexact(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())
