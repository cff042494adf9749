"""Finds the function that a `PytorchCall` names, if the worker may run it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from teletensor.common.errors import FailedPreconditionError, PermissionDeniedError
from teletensor.common.pytorch.schemas import Schema, schema_of, tensors_in
from teletensor.common.pytorch.values import dtype_named
from teletensor.protos.pytorch_pb2 import PytorchCall
from teletensor.server.execution.context import SessionContext
from teletensor.server.execution.pytorch.buffers import Graph, with_autograd
from teletensor.server.execution.pytorch.helpers import HELPERS, HELPERS_WITH_CONTEXT

_Function = Callable[..., Any]

# They set every element of what they write to, whatever it held.
_OVERWRITING = frozenset({"copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_"})


class Kernel(NamedTuple):
    """A function that takes all of a call's arguments by position.

    Attributes:
        results_in: Picks the new results from what it returns. None if it returns one new result.
        written: The positions of the arguments that it writes to.
        outs: Those of them that it may also resize.
    """

    function: _Function
    results_in: Callable[[Any], Sequence[Any]] | None = None
    written: Sequence[int] = ()
    outs: Sequence[int] = ()
    overwrites: bool = False


def kernel_for(name: str, call: PytorchCall, device: torch.device, context: SessionContext) -> Kernel:
    if name in HELPERS_WITH_CONTEXT:
        return Kernel(partial(HELPERS_WITH_CONTEXT[name], context))
    if name in HELPERS:
        return Kernel(HELPERS[name])
    schema, keywords = _agreed_schema(name, call), call.keywords[:]
    function: _Function = schema.overload._op
    fixed = {keyword: value for keyword, value in [("device", device), ("pin_memory", None)] if keyword in keywords}
    if call.default_dtype and "dtype" in schema.positions:
        fixed["dtype"] = dtype_named(call.default_dtype)
    if schema.base_name == "histc" and device.type == "cpu":
        function = partial(_histc_of_integers_too, function)
    if keywords or fixed:
        function = partial(_with_keywords, function, keywords, fixed)
    if call.default_dtype and "dtype" not in fixed:
        function = partial(_promoted, function, dtype_named(call.default_dtype))
    if "empty" in schema.base_name and schema.sources == [None]:
        function = partial(_zeroed, function)
    if call.needs_gradient:
        return Kernel(partial(_keeping_graph, function, call.needs_gradient[:]), list)
    positions = [*range(len(call.arguments) - len(keywords)), *map(schema.positions.get, keywords)]
    written, outs = ([at for at, it in enumerate(positions) if it in some] for some in (schema.written, schema.outs))
    results_in = None if schema.sources == [None] else schema.new_results
    return Kernel(function, results_in, written, outs, schema.base_name in _OVERWRITING)


def _agreed_schema(name: str, call: PytorchCall) -> Schema:
    versions = f"The client has torch {call.torch_version:.40}, and the worker has torch {torch.__version__}"
    try:
        schema = schema_of(name)
    except LookupError:
        raise FailedPreconditionError(f"the worker has no such aten operator. {versions}") from None
    if not schema.runs_on_workers:
        raise PermissionDeniedError("a worker runs only operators that compute on dense tensors and plain values")
    if schema.text != call.schema:
        raise FailedPreconditionError(
            f"its schema differs. {versions}. Install the same on both. "
            f"The client's is {call.schema:.1000}, and the worker's is {schema.text}"
        )
    return schema


def _with_keywords(function: _Function, keywords: Sequence[str], fixed: dict[str, Any], *values: Any) -> Any:
    count = len(values) - len(keywords)
    return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)) | fixed)


def _promoted(function: _Function, dtype: torch.dtype, *values: Any) -> Any:
    return function(*tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), values))


def _histc_of_integers_too(function: _Function, tensor: torch.Tensor, *values: Any, **out: torch.Tensor) -> Any:
    """CUDA's kernel takes integers, and so libraries give it those. It truncates the bounds."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool:
        return function(tensor, *values, **out)
    counts = torch.histc(tensor.double(), *map(int, values)).long().to(tensor.dtype)
    return out["out"].resize_(counts.shape).copy_(counts) if out else counts


def _zeroed(function: _Function, *values: Any) -> torch.Tensor:
    """Uninitialized memory could show what another session has left there."""
    (tensor := function(*values)).untyped_storage().fill_(0)
    return tensor


def _keeping_graph(function: _Function, needs_gradient: Sequence[bool], *values: Any) -> list[Any]:
    leaves: list[torch.Tensor] = []
    with with_autograd():
        results = tensors_in(function(*_with_leaves(list(values), iter(needs_gradient), leaves)))
        return [*(result.detach() for result in results), Graph(leaves, results)]


def _with_leaves(value: Any, needs_gradient: Iterator[bool], leaves: list[torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_with_leaves(item, needs_gradient, leaves) for item in value]
    if isinstance(value, torch.Tensor) and next(needs_gradient, False):
        leaves.append(value := value.detach().requires_grad_())
    return value
