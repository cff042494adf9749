"""Attention, recurrent and other layers, kept whole so that the worker picks its fused kernels, such as cuDNN's.

Torch would take them apart before the device sees them. Which kernel runs, and what it saves, is known only on the
worker. So that keeps the operator's autograd graph, and the backward pass is one op on it.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_unflatten

from teletensor.client.pytorch import rules
from teletensor.client.pytorch.calls import call_helper
from teletensor.client.pytorch.generators import DEFAULTS, Snapshot
from teletensor.client.pytorch.inference import ASK
from teletensor.client.pytorch.mirrors import Blueprint, device_of, handle_of
from teletensor.client.pytorch.operators import Operator
from teletensor.client.pytorch.plans import HANDLE, Prediction
from teletensor.client.pytorch.scratch import building
from teletensor.common.errors import UnimplementedError
from teletensor.common.pytorch.schemas import Schema, schema_of, tensors_in
from teletensor.common.pytorch.values import Layout

ATTENTION = "scaled_dot_product_attention"
RECURRENT = [f"{name}.{form}" for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")]
# Their parts include views and spare results, which cost the client more than the arithmetic costs a GPU.
LAYERS = ("batch_norm", "layer_norm", "linear", "matmul", "rms_norm")

_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter})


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
        return building(self.schema.overload._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

    run_recorded = in_parts


class Fused(Whole):
    """One that stays whole in both passes."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._results = rules.attention_results if name == ATTENTION else rules.recurrent_results
        self._dropout = self.schema.positions["dropout_p" if name == ATTENTION else "dropout"]
        self._operator = functools.cache(self._new_operator)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self._operator(self.draws(args, kwargs), ()).run(*args, **kwargs)

    def run_recorded(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._results(self.schema, args, kwargs) is None:
            return self.in_parts(args, kwargs)
        leaves, structure = tree_flatten(args)
        constants = [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        drawn_from = DEFAULTS[device_of(args[0])].snapshot() if self.draws(args, kwargs) else None
        results = _OnWorkersGraph.apply(_Call(self, structure, constants, kwargs, drawn_from), *tensors_in(leaves))
        return results[0] if len(results) == 1 else results

    def run_keeping_graph(self, args: Sequence[Any], kwargs: dict[str, Any], are_needed: tuple[bool, ...]) -> Any:
        return self._operator(self.draws(args, kwargs), are_needed).run(*args, **kwargs)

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


class _Call(NamedTuple):
    """A call of a fused operator without its tensors, which autograd saves. `drawn_from` is for one with dropout."""

    operator: Fused
    structure: Any
    constants: list[Any]
    kwargs: dict[str, Any]
    drawn_from: Snapshot | None

    def args_with(self, tensors: Sequence[torch.Tensor]) -> Any:
        given = iter(tensors)
        return tree_unflatten([next(given) if it is torch.Tensor else it for it in self.constants], self.structure)


class _OnWorkersGraph(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> tuple[Any, ...]:
        ctx.call, ctx.are_needed = call, tuple(tensor.requires_grad for tensor in tensors)
        *results, handle = call.operator.run_keeping_graph(call.args_with(tensors), call.kwargs, ctx.are_needed)
        # As a saved tensor, the graph is freed after the backward pass, and activation checkpointing recomputes it.
        graph = Blueprint(Layout.row_major(torch.uint8, (0,)), device_of(results[0])).tensor(handle)
        # The graph may use the results. These aliases count writes to them, after which the graph is made again.
        graph.untyped_storage().results = [result.detach() for result in results]
        ctx.save_for_backward(graph, *tensors)  # So that autograd notices writes to the arguments.
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        graph, *tensors = ctx.saved_tensors
        if not (given := tensors_in(cotangents)):
            found = []
        elif torch.is_grad_enabled() or not all(map(torch._C._has_storage, given)):  # A higher order, or under vmap.
            found = _gradients_in_parts(ctx.call, tensors, ctx.are_needed, cotangents)
        else:
            handle = handle_of(graph) if _is_intact(graph) else _new_graph(ctx.call, tensors, ctx.are_needed)
            layouts = tuple(map(rules.like, itertools.compress(tensors, ctx.are_needed)))
            found = call_helper("gradients", layouts, handle, cotangents)
        gradients = iter(found)
        return None, *(next(gradients, None) if is_needed else None for is_needed in ctx.are_needed)


def _is_intact(graph: torch.Tensor) -> bool:
    results = getattr(graph.untyped_storage(), "results", None)  # A hook such as `save_on_cpu` gives back a copy.
    return results is not None and not any(result._version for result in results)


def _new_graph(call: _Call, tensors: Sequence[torch.Tensor], are_needed: tuple[bool, ...]) -> Any:
    with DEFAULTS[device_of(tensors[0])].rewound(call.drawn_from) if call.drawn_from else contextlib.nullcontext():
        return call.operator.run_keeping_graph(call.args_with(tensors), call.kwargs, are_needed)[-1]


def _gradients_in_parts(
    call: _Call, tensors: Sequence[torch.Tensor], are_needed: Sequence[bool], cotangents: Sequence[Any]
) -> Any:
    """Runs the operator again, as parts that autograd can differentiate to any order."""
    if call.drawn_from:
        raise UnimplementedError(f"{call.operator.schema.name} with dropout has no second derivative or batched one.")
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        fresh = [tensor.view_as(tensor) for tensor in tensors]  # Or one that is given twice would count twice.
        results = tensors_in(call.operator.in_parts(call.args_with(fresh), call.kwargs))
    outputs, given = zip(*[pair for pair in zip(results, cotangents, strict=True) if pair[1] is not None], strict=True)
    needed = list(itertools.compress(fresh, are_needed))
    return torch.autograd.grad(outputs, needed, given, create_graph=is_recorded, allow_unused=True)
