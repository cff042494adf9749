"""Indices of every kind, valid and invalid, into one array."""

import numpy as np
import pytest

from tests.support.helpers import assert_same

at = np.s_
GRID = np.arange(120.0).reshape(2, 3, 4, 5)
ROWS, PAIRS = np.array([2, 0, -1]), np.array([[0], [1]])
INDICES = [
    *(1, -1, (), ..., None, at[::-1], at[:, -1, 1::2], at[..., None, -2], at[5:], at[-(10**30) :, 2:0:-1]),
    *(at[1, 2, 3, 4], at[1, 2, 3, 4, ...], np.int8(1), at[np.int64(1) :], np.array(1), at[:, np.array(2), 1:]),
    *([1, 0, 1], [], [[0], [1]], at[:, ROWS], at[PAIRS, ROWS], at[PAIRS, :, ROWS], at[0, :, ROWS], at[:, 0, ROWS]),
    *(at[..., ROWS], at[:, ROWS, ..., ROWS, ROWS], at[None, :, ROWS, None, ROWS], at[::-1, ROWS.astype("int8"), 1:3]),
    *(GRID > 50, GRID < 0, GRID[..., 0, 0] % 40 == 0, at[..., GRID[0, 0] % 2 == 0], [True, False]),
    *(at[1, ROWS != 0], at[[0, 1], ROWS != 0], at[PAIRS, ROWS != 0], at[:, ROWS != 0, :, [1, 4]]),
    *(True, False, np.True_, at[0, True], at[:, True, ROWS], at[..., np.array(False)], range(2)),
]
BAD_INDICES = [
    *(2, at[..., -6], at[0, 0, 0, 0, 0], at[..., ...], 1.0, "a", [0.5], np.zeros(2), [0, 2], at[:, [-4]], 10**30),
    *(at[[0, 1], [0, 1, 2]], np.ones(3, bool), np.ones((2, 2), bool), at[:, :, :, :, [0]], [[0], [0, 1]], [None]),
    at[np.array([0, 1, 0]), np.array([True, False, True])],
]


def remote(session, index):
    """The index with tensors in place of its arrays."""
    items = index if isinstance(index, tuple) else (index,)
    return tuple(session.put(item) if isinstance(item, np.ndarray) else item for item in items)


def assert_index_is_refused(session, index):
    """Reading and writing both raise, and the write changes nothing."""
    tensor = session.put(GRID)
    for given in index, remote(session, index):
        with pytest.raises(IndexError):
            tensor[given].numpy()
        with pytest.raises(IndexError):
            tensor[given] = 0
    assert_same(tensor, GRID)
