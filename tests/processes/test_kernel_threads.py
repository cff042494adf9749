"""Programs on large arrays give NumPy's bits on a worker with several threads, which fuses their elementwise ops."""

import numpy as np
import psutil
import pytest

import teletensor as tt
import teletensor.numpy as tnp
from tests.support.worker_command import worker


@pytest.fixture(scope="module")
def threaded_cluster():
    with tt.LocalCluster(workers=1, threads=3, memory_limit="100M") as cluster:
        yield cluster


@pytest.fixture
def session(threaded_cluster):
    with tt.EagerSession(threaded_cluster) as session:
        yield session


def smooth(a, b):
    b[1:-1, 1:-1] = 0.2 * (a[1:-1, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
    return b


def smooth_in_place(a, b):
    a[1:-1] = 0.5 * (a[2:] + a[:-2])
    a[:, 1:] -= 0.5 * (a[:, :-1] * b[:, 1:])
    a[::-1] = a * 3
    return a


def leapfrog(a, b):
    a[1:] -= 0.5 * (b[1:] - b[:-1])
    b[:-1, :-1] *= a[1:, 1:] - a[:-1, :-1]
    return b


def reuse_names(a, b):
    before = a + 0
    a += b
    a *= a - b[0]
    b = np.where(a > 0.5, np.sqrt(a * a + 1), -b) / before
    return b + a.astype("float32")


def transposed(a, b):
    a.T[1:] += (b.T[1:] * 2 - b.T[:-1]) ** 2
    return (a.T + 1) * b.T + np.outer(a[0], b[:, 0])


def extremes(a, b):
    return (a * b - a).max(axis=0) + (a.T * 2).min(axis=1) + (a > b).sum(axis=0)


@pytest.mark.parametrize("wrap", [lambda function: function, tt.function], ids=["eager", "traced"])
@pytest.mark.parametrize("program", [smooth, smooth_in_place, leapfrog, reuse_names, transposed, extremes])
@pytest.mark.parametrize("shape", [(240, 250), (1100, 1001)])
def test_a_program_gives_numpys_bits(session, wrap, program, shape):
    arrays = list(np.random.default_rng(0).random((2, *shape)))
    tensors, wrapped = list(map(session.put, arrays)), wrap(program)
    for _ in range(2):
        for found, expected in zip([wrapped(*tensors), *tensors], [program(*arrays), *arrays], strict=True):
            np.testing.assert_array_equal(found.numpy(), expected, strict=True)


def test_a_traced_formula_needs_no_room_for_its_temporaries(session):
    a, b = tnp.full(5 << 20, 2.0), tnp.full(5 << 20, 3.0)
    assert tt.function(lambda a, b: (a * a + b * b).sum())(a, b).item() == 13 * (5 << 20)


def test_an_error_names_its_op_and_its_line(session):
    x = tnp.ones(1 << 20, "int64")
    doubled = x + x
    power = doubled ** (x - 2)
    with pytest.raises(tt.errors.InvalidArgumentError, match=r"Pow .*test_kernel_threads.py:\d+.*exponent"):
        (power + 1).numpy()
    assert doubled.sum().item() == 2 << 20


def test_seeded_draws_are_numpys(session):
    ours, numpys = tnp.random.default_rng(3), np.random.default_rng(3)
    for method, size in [("standard_normal", (700, 1000)), ("random", 600_000), ("standard_normal", 5)]:
        np.testing.assert_array_equal(getattr(ours, method)(size).numpy(), getattr(numpys, method)(size))


@pytest.mark.slow
def test_the_flag_reaches_the_pool():
    with worker("--threads", "100", OMP_NUM_THREADS="1") as child:
        assert psutil.Process(child.pid).num_threads() > 100
