"""`session.cancel()` drops queued and parked work, and `tt.recover` undoes the writes among it."""

import numpy as np
import pytest

import teletensor as tt
from teletensor import errors


def never_comes(session, container, device):
    return session.execute("Unstage", dtypes=[np.float64], container=container, device=device)[0].sum()


@pytest.mark.slow
def test_cancel_frees_a_session_from_queued_work(either_session):
    @tt.function
    def step():
        counts[0] += (m @ m)[0, 0]
        log[0] = counts[0]

    session, steps = either_session, 100
    m, counts, log, z = map(session.put, (np.eye(1000), np.zeros(1), np.zeros((400, 400)), np.array([1 + 2j, 3j])))
    part, imaginary, far = z[:1], z.imag, session.put(np.ones(2), session.devices[1])
    session.sync()
    for _ in range(steps):
        step()
    for _ in range(2000):  # Minutes of work, so that no stall of this process lets the worker finish.
        product = m @ m
    counts += 0
    cached = [session.put(part, far.device), imaginary + 0, session.execute("Neg", far, device=m.device)[0]]
    session.cancel()
    assert int(session.put(1) + 1) == 2
    session.sync()
    for tensor in (product, *cached):
        with pytest.raises(errors.CancelledError, match=r"test_cancel\.py.*session\.cancel"):
            tensor.numpy()
    with pytest.raises(errors.CancelledError, match=r"tt\.recover"):
        counts.numpy()
    assert len(tt.recover([m, counts, log, z])) in (1, 2)
    done = counts.item()
    assert log[0, 0].item() == done
    step()
    assert log[0, 0].item() == done + 1
    assert (part.tolist(), imaginary.tolist(), (z + far).tolist()) == ([1 + 2j], [2, 3], [2 + 2j, 1 + 3j])


def test_cancel_ends_parked_ops_on_every_worker_and_takes_nothing(either_session, container):
    session, (first, second, _) = either_session, either_session.devices
    p, variable = session.put(np.ones(3), second), tt.Variable(np.ones(3), device=second)
    p += 1
    session.sync()
    awaited = never_comes(session, container, first)
    p -= awaited
    p[0] = 9
    variable += p
    variable += np.ones(3)
    session.stats()
    session.cancel()
    session.cancel()
    session.sync()
    with pytest.raises(errors.CancelledError):
        awaited.numpy()
    assert len(tt.recover(p)) == 1
    assert (p.tolist(), variable.numpy().tolist()) == ([2, 2, 2], [1, 1, 1])
    session.execute("Stage", [np.float64(5)], container=container, device=first)
    assert float(never_comes(session, container, first)) == 5


def test_a_get_that_has_returned_is_not_undone(session):
    area, m = tt.StagingArea([np.int64]), session.put(np.eye(2))
    for number in range(20):
        area.put([np.int64(number)])
        (got,) = area.get()
        session.cancel()
        assert (int(got), area.size(), m.sum().item()) == (number, 0, 2)


@pytest.mark.slow
def test_a_cancelled_integer_is_not_known_to_the_client(session):
    table = session.put(np.array([3, 4]))
    session.sync()
    m = session.put(np.eye(1000))
    for _ in range(2000):  # Minutes of work, so that no stall of this process lets the worker finish.
        m @ m
    k, (first, _) = table[0], table
    k += 1
    session.cancel()
    for number in (k, k + 1, k.to_device(session.devices[1]), first):
        with pytest.raises(errors.CancelledError):
            int(number)
    assert int(table[1] + 1) == 5
