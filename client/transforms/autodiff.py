"""`grad` and `value_and_grad`: reverse mode, over the tape of one call.

The way back is ordinary ops, each on the device where its forward op ran. So it never waits either, and can be
differentiated again or traced.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from teletensor.client.arrays.calls import call, call_all, operand
from teletensor.client.dispatch.handles import Device
from teletensor.client.state.variable import Variable
from teletensor.client.support import callsite, trees
from teletensor.client.tensor.interpreter import STAND_INS, TRACE, Untraceable
from teletensor.client.tensor.tape import (
    OPEN_TAPES,
    LateShape,
    Step,
    Tape,
    Tracked,
    is_tracked,
    listed,
    record_copy,
    tracked,
)
from teletensor.client.tensor.tensor import Tensor
from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError, UnimplementedError
from teletensor.common.ops.gradients import AddInto
from teletensor.common.specs import Shape


def value_and_grad(f: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., tuple[Any, Any]]:
    """Gives a function that returns `f`'s result and its gradient by the first argument.

    That argument is a tensor or variable, or a list, tuple or dict of them, and the gradient has its structure.

    Args:
        f: Returns a real scalar tensor.
        has_aux: `f` returns a pair, whose second item is passed on and not differentiated.
    """

    @functools.wraps(f)
    def differentiated(argument: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        leaves: list[Any] = []
        structure = trees.flatten(argument, leaves)
        tape = Tape()
        try:
            with _recording(tape):
                watched = [_watch(leaf, tape) for leaf in leaves]
                result = f(trees.unflatten(structure, (leaf for leaf, _ in watched)), *args, **kwargs)
                value = _value_in(result, has_aux)
            gradients = _Backward(value).gradients(tape, [node for _, node in watched])
        finally:
            tape.steps.clear()
        return result, trees.unflatten(structure, iter(gradients))

    return differentiated


def grad(f: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """As `value_and_grad`, but the function returns only the gradient, or with `has_aux` the pair (gradient, aux)."""
    both = value_and_grad(f, has_aux=has_aux)

    @functools.wraps(f)
    def differentiated(argument: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, gradient = both(argument, *args, **kwargs)
        return (gradient, result[1]) if has_aux else gradient

    return differentiated


@contextlib.contextmanager
def _recording(tape: Tape) -> Iterator[None]:
    outer = STAND_INS.get()
    try:
        OPEN_TAPES.add(tape)
        STAND_INS.set({} if outer is None else outer)
        yield
    finally:
        OPEN_TAPES.discard(tape)
        STAND_INS.set(outer)


def _watch(leaf: Any, tape: Tape) -> tuple[Any, Tracked]:
    """Gives what `f` gets in place of the leaf. Other references to a tensor stay constants."""
    if isinstance(leaf, Variable):
        tensor = leaf._as_input(leaf._evaluator, True)
    elif isinstance(leaf := operand(leaf), Tensor):
        leaf = tensor = leaf._snapshot()
    else:
        raise InvalidTypeError(f"grad differentiates by tensors and variables, not {leaf!r:.80}. See tt.function.")
    if is_tracked(tensor):
        record_copy(tensor._snapshot(), tensor)  # Outer tapes see a copy, which this one starts from.
    tensor._node = node = tracked(tensor, (tape,)) if not is_tracked(tensor) else tensor._node
    if node is None:
        raise InvalidTypeError(f"A gradient needs floats or complex numbers, but got {leaf!r}. Convert with astype().")
    node.tapes = tuple({*node.tapes, tape})
    return leaf, node


def _value_in(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, list | tuple) and len(result) == 2):
        raise InvalidTypeError(f"With has_aux, the function must return a pair, not {result!r:.80}.")
    value = result[0] if has_aux else result
    value = value.read_value() if isinstance(value, Variable) else value
    if not isinstance(value, Tensor) or value.dtype not in dtypes.FLOATS:
        hint = " Pass has_aux=True to return more." if isinstance(value, list | tuple) else ""
        raise InvalidTypeError(f"grad needs a function that returns a tensor of floats, not {value!r:.80}.{hint}")
    if value._known_shape is None and TRACE.get() is not None:
        raise Untraceable
    if value.shape:
        raise InvalidArgumentError(f"grad needs a scalar result, but its shape is {value.shape}. Sum it, for example.")
    return value._snapshot()


class _Backward:
    """Each sum is a tensor of its own, which may be overwritten, on the device of the value that it belongs to."""

    def __init__(self, value: Tensor) -> None:
        self._xp = _gradient_namespace(value.__array_namespace__())
        self._session = value.device.session
        self._sums: dict[Tracked, Tensor] = {}
        if value._node is not None:
            self._sums[value._node] = self._session.put(np.ones((), value.dtype), value.device)

    def gradients(self, tape: Tape, leaves: Sequence[Tracked]) -> list[Tensor]:
        kept = set(leaves)
        with np.errstate(all="ignore"):  # For what gradients compute from the host's scalars.
            while tape.steps:
                self._undo(tape, tape.steps.pop(), kept)
        sums = [self._sums[leaf] if leaf in self._sums else self._zeros(leaf) for leaf in leaves]
        return [call("Conj", total, device=total.device) if total.dtype.kind == "c" else total for total in sums]

    def _undo(self, tape: Tape, step: Step, kept: set[Tracked]) -> None:
        reached = [node in self._sums for node in step.outputs]
        if not any(reached):
            return
        values = (*step.inputs, *step.outputs)
        if TRACE.get() is not None and any(node and isinstance(node.shape, LateShape) for node in values):
            raise Untraceable
        if step.partials is None:
            function = step.bound.attrs.get("function")
            raise UnimplementedError(
                f"{step.bound.op.name}{f' ({function})' if function else ''}, issued at "
                f"{callsite.describe(step.source)}, has no gradient. If its result should count as a constant, "
                "pass it through tt.stop_gradient()."
            )
        with self._session.device(step.device):
            flat = [self._take(node, kept) for node in step.outputs]
            g = flat[0] if step.bound.has_bare_output or not step.bound.op.outputs else flat
            for place, function, needs in step.partials:
                nodes = [node if node and tape in node.tapes else None for node in listed(step.inputs[place])]
                if any(nodes):
                    named = {name: reached if name == "reached" else self._recall(step, name) for name in needs}
                    result = function(self._xp, g, **named)
                    for node, gradient in zip(nodes, result if isinstance(place, slice) else [result], strict=True):
                        if node is not None and gradient is not None:
                            self._add(node, gradient() if callable(gradient) else gradient)

    def _take(self, node: Tracked | None, kept: set[Tracked]) -> Tensor | None:
        if node is None or node not in self._sums:
            return self._zeros(node) if node else None
        return self._sums[node]._snapshot() if node in kept else self._sums.pop(node)

    def _recall(self, step: Step, name: str) -> Any:
        is_const = any(arg.is_const and arg.name == name for arg in step.bound.op.inputs)
        saved = step.saved[name]
        if isinstance(saved, list):
            return [self._restored(item, step.device, is_const) for item in saved]
        return self._restored(saved, step.device, is_const)

    def _restored(self, saved: Any, device: Device, is_const: bool) -> Any:
        if isinstance(saved, Tensor):
            known = saved._handle.constant
            return saved.to_device(device) if not is_const else saved.numpy() if known is None else known
        if isinstance(saved, np.ndarray) and not is_const:
            return self._session.put(saved, device) if saved.ndim else saved[()]
        return _known(saved)

    def _add(self, node: Tracked, gradient: Any) -> None:
        total = self._sums.get(node)
        if isinstance(gradient, AddInto):
            total = self._sums[node] = self._zeros(node) if total is None else total
            gradient.add(total)
            return
        gradient = _summed_to(gradient, _known(node.shape))
        if gradient.dtype.kind == "c" and node.dtype.kind != "c":
            gradient = self._xp.real(gradient)
        gradient = gradient.astype(node.dtype, copy=False).to_device(node.device)
        self._sums[node] = gradient._snapshot() if total is None else call("AddV2", total, gradient, device=node.device)

    def _zeros(self, node: Tracked) -> Tensor:
        zeros: Tensor = self._xp.zeros(_known(node.shape), dtype=node.dtype, device=node.device)
        return zeros


def stop_gradient(x: Any) -> Any:
    """The value of `x`, as a constant for `grad`."""
    return call("StopGradient", x)


def _known(shape: Any) -> Any:
    return shape.tensor.shape if isinstance(shape, LateShape) else shape


def _summed_to(gradient: Any, shape: Shape) -> Any:
    """Undoes broadcasting."""
    if gradient.shape == shape:
        return gradient
    sizes = zip(range(gradient.ndim - 1, -1, -1), (*reversed(shape), *[1] * gradient.ndim), strict=False)
    axes = tuple([axis for axis, size in sizes if size != gradient.shape[axis]])
    total = call("Sum", gradient, axes) if axes else gradient
    return total if total.shape == shape else total.reshape(shape)


@functools.cache
def _gradient_namespace(array_api: ModuleType) -> SimpleNamespace:
    def overwrite(op_type: str, target: Tensor, *inputs: Any, **attrs: Any) -> None:
        target._overwrite(op_type, inputs, attrs)

    names = {name: getattr(array_api, name) for name in array_api.__all__}
    return SimpleNamespace(**vars(array_api) | names, op=call, op_all=call_all, overwrite=overwrite, sum_to=_summed_to)
