"""How an op declares its gradient: one function per differentiable input, under that input's name.

    grad={"a": lambda xp, g, b: g @ b.mT, "b": lambda xp, g, a: a.mT @ g}

A gradient function runs on the client and issues ops on the forward op's device, so it can itself be differentiated and
traced. Its parameters are `xp` and then any of the following, by name. A tape keeps only what is named.

- `g`, the gradient of the output, or a flat list if the op has several outputs.
- An input or output, as a tensor. A list argument is a list, and a `const` input is a NumPy array. A scalar
  that came from the host stays a NumPy scalar.
- `<input>_shape`, a tuple, or a list of them. Use it if the values do not matter.
- An attr, or `all_attrs` for a mapping of them.
- `reached`, which says for each output whether any gradient reached it. If none did, its item of `g` is zeros.

An elementwise op's function leaves `g` out, and returns the plain derivative:

    grad={"x": lambda xp, x: xp.cos(x)}

The caller multiplies by `g` in such a way that zero stays zero, even if the derivative is infinite or NaN. So a branch
that `where` did not take adds nothing. A function that takes `g` gets the same from `derivatives.times` and `over`.

`xp` is `teletensor.array_api`, plus `xp.op(op_type, *inputs, **attrs)` for an op's first output, `xp.op_all` for all,
`xp.sum_to(x, shape)`, which undoes broadcasting, and `xp.overwrite`, which replaces the first input by the output. The
last function in the mapping may overwrite `g`.

The result, or each item of the list for a list argument, may still have the axes that broadcasting added and any
inexact dtype: the caller sums and casts it to fit the input. An input that is left out has a zero gradient, and so does
one whose function returns None. A costly item of a list may be a function of no arguments, which is called only if its
input is tracked.

For complex numbers, `g` stands for `dL/dx - i dL/dy`. So a holomorphic op multiplies by its plain derivative, with no
conjugate, and the gradient that the user gets is conjugated once at the end.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

from teletensor.common.errors import UnimplementedError
from teletensor.common.ops.attrs import Attrs

Partials: TypeAlias = Mapping[str, Callable[..., Any]]
# If the gradient depends on attrs, as ArrayUnary's does, `grad` is a function from the attrs to the partials.
Gradient: TypeAlias = Partials | Callable[[Attrs], Partials | None]

# For an op whose outputs are constant wherever they are continuous, such as Floor.
ZERO: Partials = {}


@dataclass(frozen=True)
class Unknown:
    """Marks an input whose gradient is not implemented. Leaving the input out would silently give it zero."""

    message: str

    def __call__(self, xp: Any) -> NoReturn:
        raise UnimplementedError(self.message)


class AddInto(NamedTuple):
    """A sparse gradient. `add` adds it to a tensor in place, at a cost proportional to its nonzero part."""

    add: Callable[[Any], None]
