"""Einstein summation, lowered to diagonals, sums and one batched matrix product so that BLAS does the work."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from teletensor.common import dtypes
from teletensor.common.errors import InvalidArgumentError
from teletensor.common.ops import attrs, rules, scratch
from teletensor.common.ops.registry import Array, Family, Namespace, Operand
from teletensor.common.specs import MAX_RANK, Shape

FAMILY = Family("Linear algebra")

# A named axis is labelled by its character. The axes under an ellipsis are numbered -1, -2, ... from its end, so that
# they align as in broadcasting.
Label: TypeAlias = str | int
Labels: TypeAlias = tuple[Label, ...]

_NAMES = rf"[A-Za-z0-9]{{0,{MAX_RANK}}}"
_TERM = rf"{_NAMES}(?:\.\.\.{_NAMES})?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})?)->({_TERM})")


@functools.lru_cache(maxsize=1024)
def _parse(equation: str, ranks: tuple[int, ...]) -> tuple[tuple[Labels, ...], Labels]:
    """Returns a label for every axis of each input, and of the output."""
    match = _EQUATION.fullmatch(equation)
    if match is None:
        raise InvalidArgumentError(
            f"equation {equation!r:.80} must read like 'ij,jk->ik': one or two inputs, an arrow and no spaces"
        )
    terms, result = match[1].split(","), match[2]
    rules.require(len(terms) == len(ranks), f"equation {equation!r} takes {len(terms)} inputs, not {len(ranks)}")
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    for term, rank, count in zip(terms, ranks, unnamed, strict=True):
        rules.require(count >= 0 if "..." in term else count == 0, f"{term!r} does not fit an input of rank {rank}")
    rules.require("..." in result or not any(unnamed), f"the output of {equation!r} needs an ellipsis too")
    rules.require(set(result) <= {".", *match[1]}, f"the output of {equation!r} has a label that no input has")
    return tuple(map(_expand, terms, unnamed)), _expand(result, max(unnamed))


def _expand(term: str, unnamed: int) -> Labels:
    before, _, after = term.partition("...")
    return (*before, *range(-unnamed, 0), *after)


def _einsum_shape(inputs: list[Operand], *, equation: str) -> Shape:
    terms, output = _parse(equation, tuple(x.ndim for x in inputs))
    sizes: dict[Label, int] = {}
    for x, labels in zip(inputs, terms, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.setdefault(label, size)
            if isinstance(label, str):
                rules.require(size == known, f"label {label!r} stands for both size {known} and size {size}")
            else:
                rules.require(size == known or 1 in (size, known), f"sizes {known} and {size} do not broadcast")
                sizes[label] = size if known == 1 else known
    return tuple(sizes[label] for label in output)


def _gradients(xp: Namespace, g: Array, inputs: list[Array], equation: str) -> list[Callable[[], Array]]:
    return [functools.partial(_gradient_by, at, xp, g, inputs, equation) for at in range(len(inputs))]


def _gradient_by(at: int, xp: Namespace, g: Array, inputs: list[Array], equation: str) -> Array:
    """Swaps an input with the output. Labels that only this input has were summed over, so they are broadcast."""
    *terms, result = re.split(",|->", equation)
    term, shape, others = terms.pop(at), inputs[at].shape, inputs[:at] + inputs[at + 1 :]
    known = ",".join([result, *terms])
    sizes = dict(zip(_expand(term, len(shape) - len(term.replace("...", ""))), shape, strict=True))
    names = [label for label in sizes if isinstance(label, str)]
    kept, lost = ("".join(name for name in names if (name in known) == wanted) for wanted in (True, False))
    kept_shape = tuple(sizes[label] for label in _expand(f"...{kept}", len(sizes) - len(names)))
    part = xp.sum_to(xp.op("Einsum", [g, *others], equation=f"{known}->...{kept}"), kept_shape)
    spread = xp.broadcast_to(part, (*(sizes[name] for name in lost), *kept_shape))
    return (
        spread if term.removeprefix("...") == kept else xp.op("Einsum", [spread], equation=f"{lost}...{kept}->{term}")
    )


@FAMILY.op(
    "Einsum",
    "inputs: N * T -> output: T",
    attrs={"equation": attrs.string(), "N": attrs.integer(minimum=1), "T": attrs.dtype()},
    shape=_einsum_shape,
    grad={"inputs": _gradients},
    scratch=scratch.contraction,
    is_lean=True,
)
def einsum(xp: Namespace, inputs: list[Array], *, equation: str) -> Array:
    """Contracts one or two tensors by an equation with an explicit output, such as `...ij,...jk->...ik`.

    Only the axes under an ellipsis broadcast. A repeated label reads a diagonal, or in the output writes one.
    """
    if any(0 in x.shape for x in inputs):
        return xp.zeros(_einsum_shape(inputs, equation=equation), dtype=inputs[0].dtype)
    terms, output = _parse(equation, tuple(x.ndim for x in inputs))
    if (dtype := inputs[0].dtype) in dtypes.HALVES and not _is_plain_product(terms, output):
        wide = [xp.astype(x, dtypes.FLOAT32) for x in inputs]
        return xp.astype(xp.asarray(einsum(xp, wide, equation=equation)), dtype)
    if len(inputs) == 1:
        result, labels = _simplify(xp, inputs[0], terms[0], output)
    else:
        left = _simplify(xp, inputs[0], terms[0], terms[1] + output)
        right = _simplify(xp, inputs[1], terms[1], terms[0] + output)
        result, labels = _contract(xp, *left, *right, output)
    return _lay_out(xp, result, labels, output)


def _is_plain_product(terms: Sequence[Labels], output: Labels) -> bool:
    """Whether every sum is part of one matrix product, so that 16-bit floats are rounded only once."""
    return len(terms) == 2 and set(terms[0]) ^ set(terms[1]) <= set(output)


def _simplify(xp: Namespace, x: Array, labels: Labels, wanted: Labels) -> tuple[Array, Labels]:
    """Leaves one axis per wanted label, by taking diagonals and summing the rest away."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            pair = tuple(axis for axis, other in enumerate(labels) if other == label)[:2]
            x = xp.linalg.diagonal(xp.moveaxis(x, pair, (-2, -1)))
            labels = (*(other for axis, other in enumerate(labels) if axis not in pair), label)
    if unwanted := tuple(axis for axis, label in enumerate(labels) if label not in wanted):
        x = xp.sum(x, axis=unwanted, dtype=x.dtype)
    return x, tuple(label for label in labels if label in wanted)


def _contract(
    xp: Namespace, x: Array, x_labels: Labels, y: Array, y_labels: Labels, output: Labels
) -> tuple[Array, Labels]:
    batch = [label for label in x_labels if label in y_labels and label in output]
    inner = [label for label in x_labels if label not in output]
    rows = [label for label in x_labels if label not in y_labels]
    columns = [label for label in y_labels if label not in x_labels]
    sizes = dict(zip(x_labels + y_labels, (*x.shape, *y.shape), strict=True))

    def as_matrices(operand: Array, labels: Labels, down: list[Label], across: list[Label]) -> Array:
        operand = _permute(xp, operand, labels, batch + down + across)
        merged = (math.prod(sizes[label] for label in group) for group in (down, across))
        return xp.reshape(operand, (*operand.shape[: len(batch)], *merged))

    x, y = as_matrices(x, x_labels, rows, inner), as_matrices(y, y_labels, inner, columns)
    multiply = xp.half_matmul if x.dtype in dtypes.HALVES else xp.matmul
    product = multiply(x, y) if inner else x * y
    shape = (*product.shape[:-2], *(sizes[label] for label in rows + columns))
    return xp.reshape(product, shape), (*batch, *rows, *columns)


def _lay_out(xp: Namespace, x: Array, labels: Labels, output: Labels) -> Array:
    """Puts the axes in the output's order, and spreads a label that it repeats along a diagonal."""
    x = _permute(xp, x, labels, tuple(dict.fromkeys(output)))
    for axis, label in enumerate(output):
        if (first := output.index(label)) < axis:
            x = xp.expand_dims(x, axis=axis)
            size = x.shape[first]
            shape = tuple(size if other in (first, axis) else 1 for other in range(x.ndim))
            x = xp.where(xp.reshape(xp.eye(size, dtype=dtypes.BOOL), shape), x, xp.zeros((), dtype=x.dtype))
    return x


def _permute(xp: Namespace, x: Array, labels: Labels, order: Sequence[Label]) -> Array:
    return xp.permute_dims(x, tuple(map(labels.index, order)))
