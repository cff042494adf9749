"""Runs a library's code once on NumPy arrays and once on tensors, and compares the results."""

import numpy as np
import pytest

import teletensor as tt


def cases(core, wide):
    return [*core, *(pytest.param(name, marks=pytest.mark.slow) for name in wide)]


def downloaded_by(session, workload, arrays):
    """Checks `workload` on tensors against NumPy, and returns how many bytes it downloaded.

    The tensors go to the second worker, to expose temporaries that are wrongly created on the default device.
    """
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
