"""An op with all its attrs settled: the one place where signatures are checked, on client and worker alike."""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from teletensor.common import dtypes
from teletensor.common.dtypes import DType, HostArray, name_of
from teletensor.common.errors import InvalidArgumentError, InvalidTypeError
from teletensor.common.ops.attrs import REQUIRED, Attrs, show
from teletensor.common.ops.registry import Arg, Array, Kernel, Namespace, Op, Operand, ShapeRule
from teletensor.common.specs import Shape, TensorSpec, check_shape, spec_of

MAX_TENSORS_PER_OP = 2**16 - 1
_shape_of = operator.attrgetter("shape")
_REMEMBERED_SHAPES = 32
_REMEMBERED_BYTES = 256
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class BoundOp:
    """Inputs and outputs are flat here: a list argument takes one position per tensor."""

    op: Op
    attrs: Attrs
    input_args: tuple[Arg, ...]
    input_dtypes: tuple[DType, ...]
    output_dtypes: tuple[DType, ...]
    const_positions: tuple[int, ...]
    places: tuple[int | slice, ...]  # Of each argument among the flat inputs.

    @functools.cached_property
    def rule(self) -> ShapeRule:
        """The shape rule as a function of the flat inputs. It returns a bare shape if `has_bare_output`.

        A const input is its NumPy value, and any other input is anything that has `Operand`'s attributes.
        """
        rule: ShapeRule = self.op.shape
        if keywords := _keywords(rule, self.attrs):
            rule = functools.partial(rule, **keywords)
        if self.op.has_list_inputs:
            rule = self._grouping(rule)
        if self.op.is_elementwise:
            return rule
        return _checking(rule) if self.op.is_lean else _remembering(rule, self.const_positions, self.has_bare_output)

    def infer(self, inputs: Sequence[TensorSpec], values: Mapping[int, HostArray], device: str) -> list[TensorSpec]:
        """Gives the outputs' specs, with unknown shapes unless all input shapes and const `values` are known."""
        operands = [
            values.get(position) if arg.is_const else None if spec.shape is None else Operand(spec.dtype, spec.shape)
            for position, (arg, spec) in enumerate(zip(self.input_args, inputs, strict=True))
        ]
        shapes = self.shapes(operands)
        return [spec_of(dtype, shape, device) for dtype, shape in zip(self.output_dtypes, shapes, strict=True)]

    def shapes(self, operands: Sequence[Any]) -> Sequence[Shape | None]:
        """Each output's shape, from inputs as for `rule`. An input that is not known well enough for that is None."""
        for operand in operands:
            if operand is None:
                is_known = self.op.overwrites and operands[0] is not None
                return [operands[0].shape] if is_known else [None] * len(self.output_dtypes)
        shapes: Any = self.rule(*operands)
        return [shapes] if self.has_bare_output else shapes or [None] * len(self.output_dtypes)

    def kernel(self, xp: Namespace, state: object = None) -> Kernel:
        """Gives a function of the flat inputs. It returns a bare array if `has_bare_output`, else a sequence."""
        kernel = xp.own_kernels.get(self.op.name, self.op.kernel)
        run: Kernel
        if isinstance(kernel, str):
            run = getattr(xp, kernel)
        else:
            run = functools.partial(kernel, xp, **_keywords(kernel, {**self.attrs, "state": state}))
        if self.op.has_list_inputs:
            run = self._grouping(run)
        has_halves = any(dtype in dtypes.HALVES for dtype in self.input_dtypes)
        if self.op.widen and has_halves:
            run = self._widening(run, xp)
        return run

    @functools.cached_property
    def has_bare_output(self) -> bool:
        return self.op.has_bare_output

    def group(self, flat: Sequence[T]) -> list[T | list[T]]:
        """Folds flat inputs back into one item per argument."""
        return [list(flat[place]) if isinstance(place, slice) else flat[place] for place in self.places]

    def input_name(self, position: int) -> str:
        arg = self.input_args[position]
        return f"{arg.name}[{position - self.input_args.index(arg)}]" if arg.is_list else arg.name

    def _grouping(self, run: Kernel) -> Kernel:
        return lambda *flat: run(*self.group(flat))

    def _widening(self, run: Kernel, xp: Namespace) -> Kernel:
        is_narrow = [
            dtype in dtypes.HALVES and not arg.is_const
            for arg, dtype in zip(self.input_args, self.input_dtypes, strict=True)
        ]

        def narrow(array: Array, dtype: DType) -> Array:
            return xp.astype(xp.asarray(array), dtype, copy=False)

        def widened(*flat: Array) -> Any:
            wide = (xp.astype(x, dtypes.FLOAT32) if is_it else x for x, is_it in zip(flat, is_narrow, strict=True))
            if self.has_bare_output:
                return narrow(run(*wide), self.output_dtypes[0])
            return list(map(narrow, run(*wide), self.output_dtypes))

        def narrow_if_possible(*flat: Array) -> Any:
            try:
                return run(*flat)
            except NotImplementedError:
                return widened(*flat)

        return narrow_if_possible if self.op.name in xp.native_halves else widened


def convert_attrs(op: Op, given: Attrs) -> dict[str, Any]:
    """Checks the attrs that a caller set, and gives their canonical values."""
    if not given.keys() <= op.attrs.keys():
        unknown = next(name for name in given if name not in op.attrs)
        raise InvalidArgumentError(f"there is no attr {unknown!r:.80}; its attrs are: {', '.join(op.attrs) or 'none'}")
    return {name: op.attrs[name].convert(name, value) for name, value in given.items()}


def bind(op: Op, inputs: Sequence[Sequence[DType]], given: Attrs) -> BoundOp:
    """Settles every attr from `given` (canonical), the inputs' dtypes (a sequence per argument) and the defaults."""
    attrs = dict(given)
    for arg, found in zip(op.inputs, inputs, strict=True):
        for name, value in _implied_attrs(arg, found):
            if name not in attrs:
                attrs[name] = _convert_implied(op, arg, name, value)
            elif attrs[name] != value:
                origin = "was set to" if name in given else "is, by an earlier input,"
                raise InvalidTypeError(
                    f"input {arg.name!r} needs attr {name!r} to be {show(value)}, but it {origin} "
                    f"{show(attrs[name])}. Ops do not promote dtypes: use Cast, or an operator"
                )
    for name, attr in op.attrs.items():
        if attrs.setdefault(name, attr.default) is REQUIRED:
            raise InvalidArgumentError(f"attr {name!r} ({attr.type_name}) has no default, so it must be set")
    if any(arg.number_attr and attrs[arg.number_attr] > MAX_TENSORS_PER_OP for arg in (*op.inputs, *op.outputs)):
        raise InvalidArgumentError(f"a list of inputs or outputs holds at most {MAX_TENSORS_PER_OP} tensors")
    input_args = tuple(arg for arg, found in zip(op.inputs, inputs, strict=True) for _ in found)
    spans = zip(op.inputs, itertools.pairwise(itertools.accumulate(map(len, inputs), initial=0)), strict=True)
    return BoundOp(
        op,
        attrs,
        input_args,
        input_dtypes=tuple(dtype for found in inputs for dtype in found),
        output_dtypes=tuple(dtype for arg in op.outputs for dtype in arg.dtypes(attrs)),
        const_positions=tuple(position for position, arg in enumerate(input_args) if arg.is_const),
        places=tuple(slice(start, end) if arg.is_list else start for arg, (start, end) in spans),
    )


def bind_flat(op: Op, inputs: Sequence[DType], given: Attrs) -> BoundOp:
    """`bind` for inputs as the wire has them."""
    length = _list_length(op, len(inputs))
    rest = iter(inputs)
    return bind(op, [[next(rest) for _ in range(length if arg.is_list else 1)] for arg in op.inputs], given)


def flat_args(op: Op, input_count: int) -> list[Arg]:
    """The argument that each flat input belongs to."""
    length = _list_length(op, input_count)
    return [arg for arg in op.inputs for _ in range(length if arg.is_list else 1)]


def count_outputs(op: Op, input_count: int, given: Attrs) -> int:
    """Needs no dtypes, so that an op can have handles before its inputs exist."""
    length = _list_length(op, input_count)
    count = 0
    for arg in op.outputs:
        if arg.number_attr:
            count += given.get(arg.number_attr, length)
        elif arg.is_list:
            count += len(given.get(arg.type_attr, range(length)))
        else:
            count += 1
    if count > MAX_TENSORS_PER_OP:
        raise InvalidArgumentError(f"an op has at most {MAX_TENSORS_PER_OP} outputs, but this one would have {count}")
    return count


def _checking(rule: ShapeRule) -> ShapeRule:
    def checked(*inputs: Any) -> Any:
        if shape := rule(*inputs):
            check_shape(shape)
        return shape

    return checked


def _remembering(rule: ShapeRule, const_positions: Sequence[int], is_bare: bool) -> ShapeRule:
    """For rules that take longer than a lookup by shapes. Only the latest few calls are kept."""
    known: dict[tuple[Any, ...], Any] = {}

    def remembered(*inputs: Any) -> Any:
        key = tuple(map(_shape_of, inputs))
        for position in const_positions:
            key += (inputs[position].tobytes(),)
        if (shapes := known.get(key, known)) is known:
            shapes = rule(*inputs)
            for shape in [shapes] if is_bare else shapes or ():
                check_shape(shape or ())
            if len(known) >= _REMEMBERED_SHAPES:
                known.clear()
            if sum(inputs[position].nbytes for position in const_positions) <= _REMEMBERED_BYTES:
                known[key] = shapes
        return shapes

    return remembered


def _list_length(op: Op, input_count: int) -> int:
    """In every op, all list arguments are equally long."""
    lists = sum(arg.is_list for arg in op.inputs)
    length, left_over = divmod(input_count - (len(op.inputs) - lists), lists or 1)
    if length < 0 or left_over or (length and not lists):
        raise InvalidArgumentError(f"{input_count} inputs do not fit its signature, {op.signature!r}")
    return length


def _implied_attrs(arg: Arg, found: Sequence[DType]) -> Iterator[tuple[str, Any]]:
    if arg.number_attr:
        yield arg.number_attr, len(found)
    elif arg.is_list:
        yield arg.type_attr, tuple(found)
        return
    for dtype in found:
        if arg.dtype is None:
            yield arg.type_attr, dtype
        elif dtype != arg.dtype:
            raise InvalidTypeError(f"input {arg.name!r} must be {name_of(arg.dtype)}, not {name_of(dtype)}")


def _convert_implied(op: Op, arg: Arg, name: str, value: Any) -> Any:
    try:
        return op.attrs[name].convert(name, value)
    except InvalidArgumentError as error:
        raise InvalidTypeError(f"input {arg.name!r} does not fit: {error}") from None


def _keywords(function: Callable[..., Any], offered: Attrs) -> dict[str, Any]:
    return {name: offered[name] for name in _keyword_names(function)}


@functools.cache
def _keyword_names(function: Callable[..., Any]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    return tuple(parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY)
