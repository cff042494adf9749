"""`print`, `str` and f-strings show what NumPy shows."""

import numpy as np
import pytest

import teletensor as tt

RANDOM = np.random.default_rng(0)
VALUES = [np.float32(0.1), np.True_, np.arange(6).reshape(2, 3), np.zeros((0, 3)), np.array([1j, np.nan])]
VALUES += [RANDOM.normal(size=shape) ** 5 for shape in [1000, 1001, (7, 6, 50), (2000, 1), (8, 8, 8, 8)]]


@pytest.mark.parametrize("options", [{}, {"precision": 2, "edgeitems": 1, "threshold": 5}, {"edgeitems": 0}])
def test_text_is_numpys(session, options):
    with np.printoptions(**options):
        for value in map(np.asarray, VALUES):
            tensor = session.put(value)
            assert (str(tensor), f"{tensor}", str(tt.Variable(value))) == (str(value), f"{value}", str(value))
            assert (str(tensor.T[tensor.T != 0]), f"{tensor.any()}") == (str(value.T[value.T != 0]), f"{value.any()}")


def test_only_what_shows_is_fetched(connect):
    session = connect(implicit_downloads="error")
    large = tt.array_api.ones((2000, 2000))
    with session.device(session.devices[1]):
        assert str(large[::2]) == str(np.ones((1000, 2000)))
    stats = session.stats()
    assert (stats.round_trips, stats.bytes_received, stats.workers[1].peer_bytes_received) == (1, 7 * 7 * 8, 0)


def test_a_failed_tensor_shows_its_failure(session):
    failed = session.put([1, 2])[session.put([5]) + 1]
    for text in str(failed), f"{failed.sum()}":
        assert "OutOfRangeError" in text
        assert __file__ in text
    with pytest.raises(IndexError):
        failed.numpy()


def test_without_a_value_the_text_says_what_it_is(cluster):
    shown = []
    with tt.EagerSession(cluster) as session:
        x = session.put([1.0])
        tt.function(lambda y: shown.extend([f"{y}", str(x)]))(x)
    assert shown == [repr(x)] * 2
    assert "closed" in str(x)
