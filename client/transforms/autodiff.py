"""`grad` and `value_and_grad`: reverse mode, over the tape of one call.

The backward pass is ordinary ops, each on the device where its forward op ran. So it never waits either, and can be
differentiated again or traced.
"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from teletensor import array_api
from teletensor.client.arrays.calls import call, call_all, operand
from teletensor.client.dispatch.handles import Device
from teletensor.client.dispatch.placer import Scope
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.state.variable import Variable
from teletensor.client.support import callsite, trees
from teletensor.client.tensor.assignment import overwrite
from teletensor.client.tensor.interpreter import RECORDERS, Untraceable, is_tracing
from teletensor.client.tensor.results import sealed
from teletensor.client.tensor.storage import Storage, Tracked
from teletensor.client.tensor.tape import STAND_INS, Entry, Tape, identity_of, is_marked, listed, record_copy, tracking
from teletensor.common import dtypes
from teletensor.common.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    InvalidTypeError,
    UnimplementedError,
)
from teletensor.common.ops.derivatives import times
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
        outer = STAND_INS.get()
        tape = Tape({} if outer is None else outer)
        recorders = {tape, tape.elsewhere}
        try:
            try:
                RECORDERS.update(recorders)
                STAND_INS.set(tape.stand_ins)
                watched = [_watch(leaf, tape) for leaf in leaves]
                result = f(trees.unflatten(structure, (leaf for leaf, _ in watched)), *args, **kwargs)
                value = _value_in(result, has_aux, tape)
            finally:
                try:
                    RECORDERS.difference_update(recorders)
                finally:  # A Ctrl-C can come between any two calls.
                    STAND_INS.set(outer)
            gradients = _Backward(value).gradients(tape, [tracked for _, tracked in watched])
        finally:
            tape.entries.clear()
        return result, trees.unflatten(structure, iter(sealed(gradients)))

    return differentiated


def grad(f: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """As `value_and_grad`, but the function returns only the gradient, or with `has_aux` the pair (gradient, aux)."""
    both = value_and_grad(f, has_aux=has_aux)

    @functools.wraps(f)
    def differentiated(argument: Any, /, *args: Any, **kwargs: Any) -> Any:
        result, gradient = both(argument, *args, **kwargs)
        return (gradient, result[1]) if has_aux else gradient

    return differentiated


def stop_gradient(x: Any) -> Any:
    """The value of `x`, as a constant for `grad`."""
    return call("StopGradient", x)


def _watch(leaf: Any, tape: Tape) -> tuple[Any, Tracked]:
    """Returns what `f` gets in place of the leaf. Other references to a tensor stay constants."""
    if isinstance(leaf, Variable):
        storage = leaf.as_input(leaf.evaluator, True).root
        tape.variables.add(identity_of(storage.handle))
    elif isinstance(leaf := operand(leaf), Tensor):
        leaf = Tensor(storage := leaf.snapshot(), leaf.evaluator)
    else:
        raise InvalidTypeError(f"grad differentiates by tensors and variables, not {leaf!r:.80}. See tt.function.")
    if is_marked(storage):
        record_copy(storage.read(), storage)  # Outer tapes see a copy, which this one starts from.
    if not is_marked(storage):  # Another thread's tape can close at any moment, and then the copy has no mark.
        storage.tracked = tracking(storage, ())
    if (tracked := storage.tracked) is None:
        raise InvalidTypeError(f"A gradient needs floats or complex numbers, but got {leaf!r}. Convert with astype().")
    tracked.tapes = tuple({*tracked.tapes, tape})
    return leaf, tracked


def _value_in(result: Any, has_aux: bool, tape: Tape) -> Tensor:
    if has_aux and not (isinstance(result, list | tuple) and len(result) == 2):
        raise InvalidTypeError(f"With has_aux, the function must return a pair, not {result!r:.80}.")
    value = result[0] if has_aux else result
    value = value.read_value() if isinstance(value, Variable) else value
    if not isinstance(value, Tensor) or value.dtype not in dtypes.FLOATS:
        hint = " Pass has_aux=True to return more." if isinstance(value, list | tuple) else ""
        raise InvalidTypeError(f"grad needs a function that returns a tensor of floats, not {value!r:.80}.{hint}")
    if value.known_shape is None and is_tracing():
        raise Untraceable
    if value.shape:
        raise InvalidArgumentError(f"grad needs a scalar result, but its shape is {value.shape}. Sum it, for example.")
    storage = value.snapshot()
    if storage.tracked and tape.elsewhere in storage.tracked.tapes:
        raise FailedPreconditionError(
            "The result depends on a variable that another thread has read, and grad cannot follow that read. Call "
            "read_value() on the calling thread and hand the tensor over, or mark it with tt.stop_gradient()."
        )
    return Tensor(storage, value.evaluator)


class _Backward:
    """Each sum is a tensor of its own, which may be overwritten, on the device of the value that it belongs to."""

    def __init__(self, value: Tensor) -> None:
        self._evaluator = value.evaluator
        self._sums: dict[Tracked, Tensor] = {}
        self._result = value.root.tracked
        if tracked := value.root.tracked:
            self._sums[tracked] = self._evaluator.put(np.ones((), value.dtype), value.device)

    def gradients(self, tape: Tape, leaves: Sequence[Tracked]) -> list[Tensor]:
        kept = set(leaves)
        if not (self._result and tape in self._result.tapes):
            tape.escapes.warn_up_to(len(tape.entries))
        may_warn = bool(tape.escapes)
        with np.errstate(all="ignore"):  # For NumPy arithmetic that gradient functions do on host scalars.
            while tape.entries:
                entry = tape.entries.pop()
                if not any(reached := [output in self._sums for output in entry.outputs]):
                    continue
                if may_warn and entry.takes_constant(tape):  # The last one that may bring an escaped value back.
                    tape.escapes.warn_up_to(len(tape.entries))
                    may_warn = False
                self._pass_back(tape, entry, reached, kept)
        sums = [self._sums[leaf] if leaf in self._sums else self._zeros(leaf) for leaf in leaves]
        return [call("Conj", total, device=total.device) if total.dtype.kind == "c" else total for total in sums]

    def _pass_back(self, tape: Tape, entry: Entry, reached: list[bool], kept: set[Tracked]) -> None:
        if is_tracing() and any(it and isinstance(it.shape, Storage) for it in (*entry.inputs, *entry.outputs)):
            raise Untraceable
        if entry.partials is None:
            function = entry.bound.attrs.get("function")
            raise UnimplementedError(
                f"{entry.bound.op.name}{f' ({function})' if function else ''}, issued at "
                f"{callsite.describe(entry.source)}, has no gradient. If its result should count as a constant, "
                "pass it through tt.stop_gradient()."
            )
        with Scope(self._evaluator.placer, entry.device):
            flat = [self._take(output, kept) for output in entry.outputs]
            g = flat[0] if entry.bound.has_bare_output or not entry.bound.op.outputs else flat
            flowing = {"g": g, "reached": reached}
            for place, function, needs in entry.partials:
                inputs = [it if it and tape in it.tapes else None for it in listed(entry.inputs[place])]
                if any(inputs):
                    named = {name: flowing[name] if name in flowing else self._recall(entry, name) for name in needs}
                    result = function(_NAMESPACE, **named)
                    if result is not None and "g" not in named:
                        result = times(_NAMESPACE, g, result)
                    for given, gradient in zip(inputs, result if isinstance(place, slice) else [result], strict=True):
                        if given is not None and gradient is not None:
                            self._add(given, gradient() if callable(gradient) else gradient)

    def _take(self, output: Tracked | None, kept: set[Tracked]) -> Tensor | None:
        if output is None or output not in self._sums:
            return self._zeros(output) if output else None
        return self._sums[output].copy() if output in kept else self._sums.pop(output)

    def _recall(self, entry: Entry, name: str) -> Any:
        arg = next((arg for arg in entry.bound.op.inputs if arg.name == name), None)
        saved = entry.saved[name]
        if name.endswith("_shape") and not arg and name not in entry.bound.attrs:
            return list(map(self._shape, saved)) if isinstance(saved, list) else self._shape(saved)
        is_const = arg is not None and arg.is_const
        if isinstance(saved, list):
            return [self._restored(item, entry.device, is_const) for item in saved]
        return self._restored(saved, entry.device, is_const)

    def _restored(self, saved: Any, device: Device, is_const: bool) -> Any:
        if isinstance(saved, Storage):
            tensor, known = Tensor(saved, self._evaluator), saved.handle.constant
            return tensor.to_device(device) if not is_const else tensor.numpy() if known is None else known
        if isinstance(saved, np.ndarray) and not is_const:
            return self._evaluator.put(saved, device) if saved.ndim else saved[()]
        return saved

    def _add(self, given: Tracked, gradient: Any) -> None:
        total = self._sums.get(given)
        if isinstance(gradient, AddInto):
            total = self._sums[given] = self._zeros(given) if total is None else total
            gradient.add(total)
            return
        gradient = _summed_to(gradient, self._shape(given.shape))
        if gradient.dtype.kind == "c" and given.dtype.kind != "c":
            gradient = array_api.real(gradient)
        gradient = gradient.astype(given.dtype, copy=False).to_device(given.device)
        if total is None:
            self._sums[given] = Tensor(gradient.snapshot(), self._evaluator)
        else:
            self._sums[given] = call("AddV2", total, gradient, device=given.device)

    def _zeros(self, given: Tracked) -> Tensor:
        zeros: Tensor = array_api.zeros(self._shape(given.shape), dtype=given.dtype, device=given.device)
        return zeros

    def _shape(self, shape: Shape | Storage) -> Shape:
        return self._evaluator.learn_shape(shape) if isinstance(shape, Storage) else shape


def _summed_to(gradient: Any, shape: Shape) -> Any:
    """Undoes broadcasting."""
    if gradient.shape == shape:
        return gradient
    sizes = zip(range(gradient.ndim - 1, -1, -1), (*reversed(shape), *[1] * gradient.ndim), strict=False)
    axes = tuple([axis for axis, size in sizes if size != gradient.shape[axis]])
    total = call("Sum", gradient, axes) if axes else gradient
    return total if total.shape == shape else total.reshape(shape)


_NAMESPACE = SimpleNamespace(**vars(array_api), op=call, op_all=call_all, overwrite=overwrite, sum_to=_summed_to)
