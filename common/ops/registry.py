"""The op set. Each op is declared once, with its signature, shape rule, kernel and gradient.

A signature reads `"values: N * T, const axis: Tidx -> output: T"`:

- An argument's type is a dtype's name, a type attr, `N * T` for a list of `N` tensors, or a list(type) attr.
- `const` marks an input whose value decides the output's shape. Rule and kernel both get it as a NumPy array.

Rules and kernels take the inputs by position (a list argument as a list) and name the attrs that they want as
keyword-only parameters. For an op with exactly one output they return that output itself, and otherwise a flat
sequence.

- A rule sees an `Operand` per input and returns shapes, with None for one that depends on data. It raises
  `InvalidArgumentError` for every mistake that can be seen without the data. The client calls it to fail early, and the
  worker before every kernel, so a kernel checks only data.
- A kernel takes the device's array namespace first. It never writes to an input, but may return one or a view of one.
- `gradients.py` says how a gradient is written.
"""

import difflib
import enum
import functools
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from teletensor.common import dtypes
from teletensor.common.dtypes import DType
from teletensor.common.errors import NotFoundError
from teletensor.common.ops.attrs import Attr, Attrs
from teletensor.common.ops.gradients import Gradient, Partials
from teletensor.common.ops.scratch import Scratch
from teletensor.common.specs import Shape

# Back ends differ in their array classes, and the array API standard ships no protocol for them.
Array: TypeAlias = Any
Namespace: TypeAlias = Any
Kernel: TypeAlias = Callable[..., Any]
ShapeRule: TypeAlias = Callable[..., Any]
K = TypeVar("K", bound=Kernel)


class Operand(NamedTuple):
    """An input as a shape rule sees it."""

    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Arg:
    """An input or output. Its dtype is `dtype`, or else the value of `type_attr`."""

    name: str
    dtype: DType | None
    type_attr: str
    number_attr: str
    is_list: bool
    is_const: bool

    def dtypes(self, attrs: Attrs) -> tuple[DType, ...]:
        """The dtype of each tensor that the argument stands for."""
        dtype: Any = attrs[self.type_attr] if self.dtype is None else self.dtype
        if self.number_attr:
            count: int = attrs[self.number_attr]
            return (dtype,) * count
        return tuple(dtype) if self.is_list else (dtype,)


class Origin(enum.Enum):
    """Who defined an op. A stock TensorFlow server runs only its own."""

    TENSORFLOW = enum.auto()
    TELETENSOR = enum.auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """Everything that is known about an op before it has attrs or inputs.

    Attributes:
        family: The title of the op's section in the reference. Only documentation depends on it.
        kernel: A function, or the name of the namespace's function that is the whole kernel.
        function: For a `kernel` that is a function, see `function_name`.
        grad: None if the op has no gradient, which is an error when one has to pass through it.
        overwrites: The kernel gets a row-major first input that is its own, to write to and return.
        widen: Compute 16-bit floats in float32, and round once at the end.
        stateful: The op has effects, or equal inputs give different results.
        strand: Names the state, other than resource inputs, that the op touches. Ops of one strand start in order.
        is_elementwise: Each output element depends only on the same element of the broadcast inputs. The shape rule
            may still refuse some shapes that broadcast. Implies `is_lean`.
        is_view: As a rule, the result shares an input's memory.
        is_lean: The op is stateless and has one output, whose shape depends on no data but a mask. Its shape rule is
            cheap enough to call every time, and its temporaries are at most a few times its inputs and output together.
        stays_whole: Tells from the attrs that an elementwise kernel is not to be run in blocks: either it makes no
            pass over its elements, or it looks at all of them before it picks a method.
        is_row_major: The result is row-major, whatever the order of the input.
        takes_out: The kernel can write its result to the array `out`, as a NumPy ufunc can, and fails on no data.
        reduces: Names the namespace's reduction that the op applies to its first input, over the axes in its second.
            Only for one whose parts can be merged in any order: `sum`, `mean`, `max`, `min`, `all` or `any`.
        batch_axes: Gives the axes along which the first input and the output can be cut alike, so that the kernel
            works on each piece apart. It takes the attrs, that input's rank and the other inputs, which it may read
            only if they are const.
        touches_part: The kernel visits only a part of its first input, so that input's size costs it nothing.
        is_random: The kernel draws random numbers, which it does on the host whatever the device.
        is_explicit_copy: The op is how a user asks for a copy on another device, so no placement policy refuses it.
        scratch: Estimates the memory that the NumPy kernel takes without NumPy's allocator.
    """

    name: str
    summary: str
    family: str
    signature: str
    inputs: tuple[Arg, ...]
    outputs: tuple[Arg, ...]
    attrs: Mapping[str, Attr]
    shape: ShapeRule
    kernel: Kernel | str
    function: Callable[[Attrs], str | None] | None = None
    grad: Gradient | None = None
    origin: Origin = Origin.TENSORFLOW
    overwrites: bool = False
    widen: bool = False
    stateful: bool = False
    strand: Callable[[Attrs], Hashable] | None = None
    is_elementwise: bool = False
    is_view: bool = False
    is_lean: bool = False
    stays_whole: Callable[[Attrs], bool] | None = None
    is_row_major: bool = False
    takes_out: bool = False
    reduces: Callable[[Attrs], str | None] | None = None
    batch_axes: Callable[..., Sequence[int]] | None = None
    touches_part: bool = False
    is_random: bool = False
    is_explicit_copy: bool = False
    scratch: Scratch | None = None

    def function_name(self, attrs: Attrs) -> str | None:
        """The namespace's function that gives the op's result for these bound attrs and fails on no data, if any."""
        name = self.kernel if isinstance(self.kernel, str) else self.function and self.function(attrs)
        if name and self.widen and any(attrs[arg.type_attr] in dtypes.HALVES for arg in self.inputs):
            return None
        return name

    @functools.cached_property
    def has_const_inputs(self) -> bool:
        return any(arg.is_const for arg in self.inputs)

    @functools.cached_property
    def has_list_inputs(self) -> bool:
        return any(arg.is_list for arg in self.inputs)

    @functools.cached_property
    def has_plain_inputs(self) -> bool:
        """Whether it takes no resource and at most one list, so that its inputs need no checking against each other."""
        return sum(arg.is_list for arg in self.inputs) < 2 and all(a.dtype is not dtypes.RESOURCE for a in self.inputs)

    @functools.cached_property
    def has_bare_output(self) -> bool:
        return len(self.outputs) == 1 and not self.outputs[0].is_list

    @functools.cached_property
    def gives_scalars(self) -> bool:
        """Whether a result of rank 0 is a scalar in NumPy's terms. Views, stored values and `Fill` are arrays."""
        return not (self.is_view or self.stateful or self.name == "Fill")

    @functools.cached_property
    def is_simple(self) -> bool:
        """Whether it maps one or more single tensors of data to one output."""
        return bool(self.inputs) and self.has_plain_inputs and self.has_bare_output and not self.has_list_inputs

    def partials(self, attrs: Attrs) -> Partials | None:
        return self.grad(attrs) if callable(self.grad) else self.grad

    @property
    def maps_inexact(self) -> bool:
        """Whether floats or complex numbers can go in and come out, as a result or as a variable's next value."""

        def may_be_inexact(arg: Arg) -> bool:
            choices = (self.attrs[arg.type_attr].allowed or ()) if arg.dtype is None else (arg.dtype,)
            return any(dtype in dtypes.INEXACT for dtype in choices)

        if not any(map(may_be_inexact, self.inputs)):
            return False
        return any(map(may_be_inexact, self.outputs)) if self.outputs else self.inputs[0].dtype is dtypes.RESOURCE


OPS: dict[str, Op] = {}


class Family:
    """Declares the ops of one section of the reference. `defaults` are the fields of `Op` that they share."""

    def __init__(self, title: str, **defaults: Any) -> None:
        self.title = title
        self._defaults = defaults

    def having(self, **defaults: Any) -> "Family":
        """The same section, for a group of ops that share more fields."""
        return Family(self.title, **self._defaults | defaults)

    def add(self, name: str, signature: str, summary: str, **fields: Any) -> None:
        """Declares an op, with the given fields of `Op`."""
        if name in OPS:
            raise ValueError(f"{name} is declared twice")
        fields = self._defaults | fields
        fields.setdefault("is_lean", fields.get("is_elementwise", False))
        inputs, outputs = (_parse_args(side, fields["attrs"]) for side in signature.split("->"))
        OPS[name] = Op(
            name=name, summary=summary, family=self.title, signature=signature, inputs=inputs, outputs=outputs, **fields
        )

    def op(self, name: str, signature: str, **fields: Any) -> Callable[[K], K]:
        """`add` as a decorator of the kernel, whose docstring is the summary."""

        def decorate(kernel: K) -> K:
            self.add(name, signature, " ".join((kernel.__doc__ or "").split()), kernel=kernel, **fields)
            return kernel

        return decorate


def find_op(name: str) -> Op:
    if isinstance(name, str) and name in OPS:
        return OPS[name]
    by_lower_case = {known.lower(): known for known in OPS}
    close = [by_lower_case[match] for match in difflib.get_close_matches(str(name)[:80].lower(), by_lower_case)]
    remedy = f"Did you mean {' or '.join(close)}?" if close else "The op reference lists all ops."
    raise NotFoundError(f"There is no op named {name!r:.80}. {remedy}")


_ARG = re.compile(r"(?P<const>const )?(?P<name>\w+): (?:(?P<number>\w+) \* )?(?P<type>\w+)")
_FIXED_DTYPES = {dtypes.name_of(dtype): dtype for dtype in (*dtypes.ALL, dtypes.RESOURCE)}


def _parse_args(text: str, attrs: Mapping[str, Attr]) -> tuple[Arg, ...]:
    return tuple(_parse_arg(part.strip(), attrs) for part in text.split(",") if part.strip())


def _parse_arg(text: str, attrs: Mapping[str, Attr]) -> Arg:
    match = _ARG.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not an argument")
    dtype = _FIXED_DTYPES.get(match["type"])
    type_attr = match["type"] if dtype is None else ""
    is_list = bool(match["number"]) or (dtype is None and attrs[type_attr].is_list)
    return Arg(match["name"], dtype, type_attr, match["number"] or "", is_list, bool(match["const"]))
