import itertools

import numpy as np
import pytest

import teletensor.array_api as xp
from tests.support.helpers import assert_same
from tests.support.ops.harness import is_numpy

SIGNAL = np.random.default_rng(0).normal(size=(3, 4, 5))


@pytest.mark.parametrize("dtype", ["int32", "float32", "complex128"])
def test_transforms_are_numpys(session, dtype):
    x = (SIGNAL * (5 + 2j if dtype == "complex128" else 5)).astype(dtype)
    remote = session.put(x)
    tolerance = {} if is_numpy() else {"rtol": 0, "atol": 1e-4 if dtype == "float32" else 1e-12}
    by_suffix = {
        "": [{}, {"n": 3, "axis": 1, "norm": "ortho"}, {"n": 8, "axis": -3, "norm": "forward"}],
        "2": [{}, {"s": (2, 7)}],
        "n": [{}, {"axes": (2, 0), "norm": "ortho"}, {"s": (-1, 6), "axes": (0, 1)}, {"s": (3, -1), "axes": (0, 1)}],
    }
    for stem, suffix in itertools.product(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"], by_suffix):
        name = stem + suffix
        if hasattr(np.fft, name) and not (stem in ("rfft", "ihfft") and dtype == "complex128"):
            for options in by_suffix[suffix]:
                assert_same(getattr(xp.fft, name)(remote, **options), getattr(np.fft, name)(x, **options), **tolerance)


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies_and_shifts_are_numpys(session, n):
    for name in ("fftfreq", "rfftfreq"):
        frequencies = getattr(xp.fft, name)(n, d=0.3, device=session.devices[1])
        assert frequencies.device is session.devices[1]
        assert_same(frequencies, getattr(np.fft, name)(n, d=0.3))
    x = SIGNAL[..., :n]
    for name, axes in itertools.product(["fftshift", "ifftshift"], [None, -1, (0, 2)]):
        assert_same(getattr(xp.fft, name)(session.put(x), axes=axes), getattr(np.fft, name)(x, axes))


def test_wrong_arguments_raise_at_the_call(session):
    x = session.put(SIGNAL)
    with pytest.raises(ValueError, match="at least one point"):
        xp.fft.fft(x, n=0)
    with pytest.raises(ValueError, match="too short"):
        xp.fft.irfft(x[..., :1])
    with pytest.raises(ValueError, match="2 sizes for 1 axes"):
        xp.fft.fftn(x, s=(2, 2), axes=(0,))
    with pytest.raises(TypeError, match="real numbers"):
        xp.fft.rfft(x * 1j)
    with pytest.raises(IndexError, match="axis 3"):
        xp.fft.fft(x, axis=3)
