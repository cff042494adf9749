"""Attention, recurrent and other layers, kept whole so that the worker picks its fused kernels, such as cuDNN's.

Torch would take them apart before the device sees them. Which kernel runs, and what it saves, is known only on the
worker. So that keeps the operator's autograd graph, and the backward pass is one op on it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_unflatten

from teletensor.client.pytorch.calls import call_helper
from teletensor.client.pytorch.inference import ASK
from teletensor.client.pytorch.mirrors import Blueprint, device_of, handle_of
from teletensor.client.pytorch.operators import Operator
from teletensor.client.pytorch.plans import HANDLE, Prediction, layouts_of
from teletensor.client.pytorch.rules import like
from teletensor.common.errors import UnimplementedError
from teletensor.common.pytorch.schemas import Schema, schema_of, tensors_in
from teletensor.common.pytorch.values import Layout

ATTENTION = "scaled_dot_product_attention"
RECURRENT = [f"{name}.{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
# Their parts include views and spare results, which cost the client more than the arithmetic costs a GPU.
LAYERS = ("batch_norm", "layer_norm", "linear", "matmul", "rms_norm")

_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})


def _attention_results(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Layout, ...] | None:
    query, key, value = args[:3]
    heads = slice(-3) if kwargs.get("enable_gqa") else slice(-2)
    mask = schema.argument(3, args, kwargs)
    if not (
        query.ndim == key.ndim == value.ndim >= 2
        and query.dtype == key.dtype == value.dtype
        and (query.shape[heads], query.shape[-1], key.shape[:-1]) == (key.shape[heads], key.shape[-1], value.shape[:-1])
        and (mask is None or _fits(mask.shape, (*query.shape[:-1], key.shape[-2])))
    ):
        return None
    if query.ndim == 4 and query.shape[-1] == value.shape[-1]:  # The fused kernels follow the query's order.
        return (like(query),)
    return (Layout.row_major(query.dtype, (*query.shape[:-1], value.shape[-1])),)


def _recurrent_results(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Layout, ...] | None:
    named = dict(zip(schema.positions, args, strict=True))
    given, states = args[0], tensors_in(named["hx"])
    width = states[0].shape[-1] * (1 + named["bidirectional"])
    output = torch.empty((*given.shape[:-1], width), dtype=given.dtype, device="meta")
    if named.get("batch_first"):
        output = output.transpose(0, 1).contiguous().transpose(0, 1)
    return layouts_of(output), *(Layout.row_major(given.dtype, state.shape) for state in states)


def _fits(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(a in (1, b) for a, b in zip(shape[::-1], target[::-1], strict=False))


class Whole:
    """The kernels of an operator that stays whole unless autograd records it."""

    def __init__(self, name: str) -> None:
        self.schema = schema_of(f"aten::{name}")
        self._whole = Operator(self.schema).run

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Below autograd."""
        return self._whole(*args, **kwargs)

    def run_with_autograd(self, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in(args)
        if _is_intercepted() or not _PLAIN_TYPES.issuperset(map(type, tensors)):
            return self.in_parts(args, kwargs)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return self.run_recorded(args, kwargs)
        return self.run(*args, **kwargs)

    def in_parts(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self.schema.overload._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    run_recorded = in_parts


class Fused(Whole):
    """One that stays whole in both passes."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._results = _attention_results if name == ATTENTION else _recurrent_results
        self._dropout = self.schema.positions["dropout_p" if name == ATTENTION else "dropout"]
        self._operator = functools.cache(self._new_operator)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._operator(self.draws(args, kwargs), ()).run(*args, **kwargs)

    def run_recorded(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._results(self.schema, args, kwargs) is None:
            return self.in_parts(args, kwargs)
        leaves, structure = tree_flatten(args)
        results = _OnWorkersGraph.apply(self, structure, kwargs, *leaves)
        return results[0] if len(results) == 1 else results

    def run_keeping_graph(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        needs_gradient = tuple(tensor.requires_grad for tensor in tensors_in(args))
        results: list[Any] = self._operator(self.draws(args, kwargs), needs_gradient).run(*args, **kwargs)
        return results

    def draws(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        return bool(self.schema.argument(self._dropout, args, kwargs))

    def _new_operator(self, draws: bool, needs_gradient: tuple[bool, ...]) -> Operator:
        def predict(schema: Schema, args: Sequence[Any], kwargs: dict[str, Any]) -> Prediction:
            results = self._results(schema, args, kwargs)
            return ASK if results is None else Prediction(results + (HANDLE,) * bool(needs_gradient))

        return Operator(self.schema, predict, draws, needs_gradient)


def _is_intercepted() -> bool:
    """Whether a transform or a mode is at work that has rules only for the parts."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return bool(is_transformed or torch._C._len_torch_dispatch_stack())


class _OnWorkersGraph(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, whole: Fused, structure: Any, kwargs: dict[str, Any], *leaves: Any) -> tuple[Any, ...]:
        *results, handle = whole.run_keeping_graph(tree_unflatten(leaves, structure), kwargs)
        # As a saved tensor, the graph is freed after the backward pass, and activation checkpointing recomputes it.
        graph = Blueprint(Layout.row_major(torch.uint8, (0,)), device_of(results[0])).tensor(handle)
        graph.untyped_storage().is_graph = True
        # The graph uses the arguments and the first result. Saving those lets autograd notice writes to them.
        ctx.save_for_backward(graph, results[0], *tensors_in(leaves))
        ctx.set_materialize_grads(False)
        ctx.call = whole, structure, kwargs, [_SAVED if isinstance(it, torch.Tensor) else it for it in leaves]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        whole, structure, kwargs, constants = ctx.call
        graph, _, *tensors = ctx.saved_tensors
        saved, are_needed = iter(tensors), ctx.needs_input_grad[3:]
        leaves = [next(saved) if leaf is _SAVED else leaf for leaf in constants]
        given = tensors_in(cotangents)
        # A hook such as `save_on_cpu` gives back a copy of the graph's tensor, and vmap gives batches of cotangents.
        is_plain = hasattr(graph.untyped_storage(), "is_graph") and all(map(torch._C._has_storage, given))
        if not given:
            found = []
        elif is_plain and not torch.is_grad_enabled():
            layouts = tuple(like(leaf) for leaf, is_needed in zip(leaves, are_needed, strict=True) if is_needed)
            found = call_helper("gradients", layouts, handle_of(graph), cotangents)
        else:
            found = _gradients_in_parts(whole, leaves, are_needed, structure, kwargs, cotangents)
        gradients = iter(found)
        return None, None, None, *(next(gradients, None) if is_needed else None for is_needed in are_needed)


_SAVED = object()


def _gradients_in_parts(
    whole: Fused, leaves: list[Any], are_needed: Sequence[bool], structure: Any, kwargs: Any, cotangents: Sequence[Any]
) -> Any:
    """Runs the operator again, as parts that autograd can differentiate to any order."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        # A new tensor for each, or one that is given twice would get both its gradients twice.
        fresh = [
            (leaf.view_as(leaf) if leaf.requires_grad else leaf.detach().requires_grad_()) if is_needed else leaf
            for leaf, is_needed in zip(leaves, are_needed, strict=True)
        ]
        args = tree_unflatten(fresh, structure)
        if whole.draws(args, kwargs):
            raise UnimplementedError(
                f"{whole.schema.name} with dropout has only a plain backward pass: none of a higher order, under vmap, "
                "or with its saved tensors moved."
            )
        results = tensors_in(whole.in_parts(args, kwargs))
    pairs = [pair for pair in zip(results, cotangents, strict=True) if pair[1] is not None]
    outputs, given = zip(*pairs, strict=True)
    needed = [leaf for leaf, is_needed in zip(fresh, are_needed, strict=True) if is_needed]
    return torch.autograd.grad(outputs, needed, given, create_graph=is_recorded, allow_unused=True)


def _lstm_cell(from_input: Any, from_hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input: Any, from_hidden: Any, state: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    given, hidden = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (given[0] + hidden[0]).sigmoid(), (given[1] + hidden[1]).sigmoid()
    candidate = (given[2] + reset * hidden[2]).tanh()
    return candidate + keep * (state - candidate), keep


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


# Torch's cells call these on every device but the CPU, and only CUDA has them. Their last result is never used.
CELLS: dict[str, Callable[..., Any]] = {"_thnn_fused_lstm_cell": _lstm_cell, "_thnn_fused_gru_cell": _gru_cell}
