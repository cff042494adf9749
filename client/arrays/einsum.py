"""NumPy's `einsum`, as a chain of `Einsum` ops, which take two operands and spell everything out."""

import functools
import re
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from teletensor.client.arrays.arguments import Array, array_like
from teletensor.client.arrays.calls import operand
from teletensor.client.arrays.elementwise import promoted
from teletensor.client.arrays.products import contract
from teletensor.common.errors import InvalidArgumentError, UnimplementedError

_TERM = r"[A-Za-z]*(?:\.\.\.[A-Za-z]*)?"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


def einsum(subscripts: str, /, *operands: Array, optimize: Any = True) -> Array:
    """Contracts the cheapest pair first, whatever `optimize` says. One operand with nothing to sum gives a view."""
    if not isinstance(subscripts, str):
        raise UnimplementedError("einsum takes its subscripts as one string.")
    arrays = promoted("Einsum", list(map(array_like, operands)))
    terms, output = _spelled_out(subscripts, tuple([x.ndim for x in arrays]))
    if len(arrays) == 1 and set(terms[0]) == set(output):
        return _view(operand(arrays[0]), terms[0], output)
    pending = _without_stretched_axes(terms, arrays)
    for step in _order(pending, output):
        taken = [pending.pop(position) for position in sorted(step, reverse=True)][::-1]
        while len(taken) > 2:
            taken[:2] = [_contracted(taken[:2], taken[2:] + pending, output)]
        pending.append(_contracted(taken, pending, output))
    return pending[0][1]


@functools.lru_cache(maxsize=1024)
def _spelled_out(subscripts: str, ranks: tuple[int, ...]) -> tuple[Sequence[str], str]:
    """A letter for every axis of each operand, and of the output."""
    match = _EQUATION.fullmatch(subscripts.replace(" ", ""))
    if match is None or match[1].count(",") + 1 != len(ranks):
        raise InvalidArgumentError(
            f"{subscripts!r:.80} is no equation for {len(ranks)} operands, as 'ij,jk->ik' is for 2."
        )
    terms = match[1].split(",")
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)[: max(0, *unnamed)]
    terms = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, unnamed, strict=True)]
    if tuple(map(len, terms)) != ranks:
        raise InvalidArgumentError(f"{subscripts!r} does not fit operands of ranks {ranks}.")
    once = sorted(letter for letter, count in Counter(match[1]).items() if count == 1 and letter != ",")
    output = spare + "".join(once) if match[2] is None else match[2].replace("...", spare)
    if len(set(output)) < len(output) or not set(spare) <= set(output) <= set("".join(terms)):
        raise InvalidArgumentError(f"The output of {subscripts!r} must name input axes once each, and keep '...'.")
    return terms, output


def _view(x: Array, term: str, output: str) -> Array:
    for label in output:
        while term.count(label) > 1:
            first, last = term.index(label), term.rindex(label)
            if x.shape[first] != x.shape[last]:
                raise InvalidArgumentError(f"{label!r} stands for both size {x.shape[first]} and {x.shape[last]}.")
            x, term = x.diagonal(0, first, last), term[:first] + term[first + 1 : last] + term[last + 1 :] + label
    return x.transpose(tuple(map(term.index, output)))


def _without_stretched_axes(terms: Sequence[str], arrays: list[Array]) -> list[tuple[str, Array]]:
    """An axis of size 1 broadcasts against others of its label, which is the same as not having it."""
    pairs = list(zip(terms, arrays, strict=True))
    if not any(1 in x.shape for x in arrays):
        return pairs
    sized = {label for term, x in pairs for label, size in zip(term, x.shape, strict=True) if size != 1}
    for position, (term, x) in enumerate(pairs):
        if axes := tuple(axis for axis, label in enumerate(term) if label in sized and x.shape[axis] == 1):
            pairs[position] = "".join(label for axis, label in enumerate(term) if axis not in axes), x.squeeze(axes)
    return pairs


def _order(pending: list[tuple[str, Array]], output: str) -> Any:
    if len(pending) <= 2:
        return [range(len(pending))]
    equation = f"{','.join(term for term, _ in pending)}->{output}"
    try:
        return np.einsum_path(equation, *(np.broadcast_to(0, x.shape) for _, x in pending))[0][1:]
    except ValueError as error:
        raise InvalidArgumentError(f"einsum: {error}") from None


def _contracted(taken: list[tuple[str, Array]], others: list[tuple[str, Array]], output: str) -> tuple[str, Array]:
    terms, arrays = zip(*taken, strict=True)
    needed = output + "".join(term for term, _ in others)
    kept = "".join(label for label in dict.fromkeys("".join(terms)) if label in needed) if others else output
    return kept, contract(f"{','.join(terms)}->{kept}", *arrays)
