"""Our versions of those functions in Dask's tasks that would download a chunk, or copy it more often than they need."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from dask._task_spec import Task
from dask.array.core import concatenate_shaped

from teletensor.client.dask.graphs import tensors_in
from teletensor.client.dask.sources import upload
from teletensor.client.ndarray.tensor import Tensor
from teletensor.client.tensor.results import sealed
from teletensor.common import dtypes

_BYTES_PER_OP = 128 << 10  # A copy of this much takes as long as an op does.


def _assemble(pieces: Sequence[Any], grid: Sequence[int]) -> Any:
    """Dask's own joins tensors one axis at a time, which copies a chunk with halos once for each axis."""
    if sum(count > 1 for count in grid) < 2 or not (edges := _edges_of(pieces, grid)):
        return concatenate_shaped(pieces, grid)
    places = list(itertools.product(*[list(itertools.starmap(slice, itertools.pairwise(row))) for row in edges]))
    largest = max(range(len(pieces)), key=lambda at: pieces[at].size)
    margins = [(span.start, row[-1] - span.stop) for span, row in zip(places[largest], edges, strict=True)]
    whole = np.pad(pieces[largest], margins)
    for at, piece in enumerate(pieces):
        if at != largest:
            whole[places[at]] = piece
    return sealed(whole)


def _edges_of(pieces: Sequence[Any], grid: Sequence[int]) -> list[list[int]] | None:
    """For each axis, the borders between the pieces. None unless they are large tensors that fit together."""
    if not all(isinstance(it, Tensor) and it.known_shape is not None and it.ndim == len(grid) for it in pieces):
        return None
    if len({it.dtype for it in pieces}) > 1 or sum(it.nbytes for it in pieces) < len(pieces) * _BYTES_PER_OP:
        return None
    steps = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    sizes = [[pieces[at * steps[axis]].shape[axis] for at in range(count)] for axis, count in enumerate(grid)]
    fit = [it.shape for it in pieces] == list(itertools.product(*sizes))
    return [[0, *itertools.accumulate(row)] for row in sizes] if fit else None


def _solve_triangular(a: Any, b: Any, lower: bool = False) -> Any:
    """Dask's own calls SciPy. An upper triangle needs no pivoting, so the general solver only substitutes back."""
    if lower:
        return _solve_triangular(a[::-1, ::-1], b[::-1])[::-1]
    return np.linalg.solve(np.triu(a), b)


def _unique(x: Any, indices: Any, counts: Any, return_inverse: bool = False) -> dict[str, Any]:
    """Dask's own packs these fields into a structured array, which a tensor cannot be.

    For a chunk, Dask may pass NumPy's `arange` as the indices and `ones` as the counts. Neither is worth uploading.
    """
    if indices is None and counts is None:
        fields = {"values": np.unique(x)}
    else:
        values, first, inverse, repeats = np.unique(x, return_index=True, return_inverse=True, return_counts=True)
        fields = {"values": values}
        if indices is not None:
            fields["indices"] = indices[first] if isinstance(indices, Tensor) else first + indices[:1]
        if counts is not None:
            is_weighted = isinstance(counts, Tensor)
            fields["counts"] = np.bincount(inverse, counts).astype(np.intp) if is_weighted else repeats
    if return_inverse:
        fields["inverse"] = np.arange(len(fields["values"]), like=x)
    return fields


def _histogram(sample: Any, bins: Any, bounds: Any, weights: Any) -> Any:
    """Dask's own adds the axis for the chunks by putting the counts in a tuple."""
    return np.histogramdd(sample, bins, bounds, weights=weights)[0][None]


def _look_up(index: Any, labels: Any) -> Any:
    """As in xarray's `idxmax`. Labels that a tensor cannot hold, such as dates, are looked up on the client."""
    return (upload(labels) if labels.dtype in dtypes.ALL else labels)[index]


def _apply_along_axis(x: Any, *, func1d: Any, func1d_axis: int, func1d_args: Any, func1d_kwargs: Any) -> Any:
    if _name_of(func1d) != "xarray.core.nputils._nanpolyfit_1d":
        return np.apply_along_axis(func1d, func1d_axis, x, *func1d_args, **func1d_kwargs)
    fits = _fit_lines(np.moveaxis(x, func1d_axis, -1), *func1d_args, **func1d_kwargs)
    return np.moveaxis(fits, -1, func1d_axis)


def _fit_lines(lines: Any, design: Any, rcond: float) -> Any:
    """xarray's `polyfit` for all lines at once: the coefficients of each, and then its squared residual.

    A NaN is left out by zeroing its row. As in `lstsq`, only an overdetermined fit of full rank has a residual.
    """
    is_known = ~np.isnan(lines)[..., None]
    values, count, unknowns = np.where(is_known, lines[..., None], 0), is_known.sum(-2), design.shape[1]
    u, s, vh = np.linalg.svd(masked := is_known * design, full_matrices=False)
    is_kept = s > rcond * s[..., :1]
    solution = vh.mT @ (u.mT @ values / np.where(is_kept, s, np.inf)[..., None])
    residual = (abs(masked @ solution - values) ** 2).sum(-2)
    has_residual = (is_kept.sum(-1, keepdims=True) == unknowns) & (count > unknowns)
    return np.concatenate([np.where(count > 0, solution[..., 0], np.nan), np.where(has_residual, residual, np.nan)], -1)


# By name, since most are private: a release of Dask without one of them only loses its substitute.
_SUBSTITUTES: dict[str | None, Callable[..., Any]] = {
    "dask.array.core._numpy_vindex": _look_up,
    "dask.array.core.concatenate_shaped": _assemble,
    "dask.array.linalg._solve_triangular_lower": functools.partial(_solve_triangular, lower=True),
    "dask.array.reductions._custom_nanquantile": np.nanquantile,
    "dask.array.routines._block_histogramdd_multiarg": lambda *args: _histogram(args[:-3], *args[-3:]),
    "dask.array.routines._block_histogramdd_rect": _histogram,
    "dask.array.routines._inner_apply_along_axis": _apply_along_axis,
    "dask.array.routines._unique_internal": _unique,
    "dask.array.utils.solve_triangular_safe": _solve_triangular,
}


def substituted(node: Any) -> Any:
    """The same node if neither it nor a task among its arguments calls such a function."""
    if type(node) is not Task:
        return node
    function, args = node.func, tuple(map(substituted, node.args))
    if ours := _SUBSTITUTES.get(_name_of(function)):
        function = functools.partial(_for_tensors, ours, function)
    elif all(map(operator.is_, args, node.args)):
        return node
    return Task(node.key, function, *args, **node.kwargs)


def _for_tensors(ours: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (ours if next(tensors_in(args), None) is not None else theirs)(*args, **kwargs)


def _name_of(function: Any) -> str | None:
    return f"{function.__module__}.{function.__name__}" if isinstance(function, FunctionType) else None
