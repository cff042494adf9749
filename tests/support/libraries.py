"""Runs a library's code once on NumPy arrays and once on tensors, and compares the results."""

import numpy as np
import pytest

import teletensor as tt


def cases(core, wide):
    return [*core, *(pytest.param(name, marks=pytest.mark.slow) for name in wide)]


def downloaded_by(session, workload, arrays):
    """The tensors are on the second worker, so that a temporary made on the default device is not next to them."""
    tensors = [session.put(array, session.devices[1]) for array in arrays]
    actual = workload(*tensors)
    downloaded = session.stats().bytes_received
    _compare(actual, workload(*(array.copy() for array in arrays)))
    return downloaded


def _compare(actual, expected):
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            _compare(*pair)
        return
    if isinstance(actual, tt.Tensor):
        actual = actual.numpy()
        assert actual.dtype.kind == np.asarray(expected).dtype.kind
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9)
