"""Shapes of work that are hard on a worker's memory. Each takes a session, two devices, a size in MiB and a length.

With a `sync()` after every line, none needs more than four tensors of that size on a worker.
"""

import numpy as np

import teletensor as tt

xp = tt.array_api


def ones(mib, device):
    return xp.ones(int(mib * 2**17), device=device)


def slowly(x):
    return xp.sort(xp.sin(x)).max() * 0 + x.max()


def slow_consumer(session, first, second, mib, steps):
    x, total = ones(mib, first), session.put(0.0, second)
    for step in range(steps):
        with session.device(first):
            made = x + step
        with session.device(second):
            total = total + slowly(made)
    assert float(total) == steps * (steps + 1) / 2


def slow_producer(session, first, second, mib, steps):
    """Only scalars cross, but the ops that wait for them keep large tensors."""
    x, y, total = ones(mib, first), ones(mib, second), session.put(0.0, second)
    for step in range(steps):
        with session.device(first):
            factor = slowly(x)
        with session.device(second):
            total = total + ((y + step) * factor).max()
    assert float(total) == steps * (steps + 1) / 2


def there_and_back(session, first, second, mib, steps):
    """At first every op is parked, behind one slow scalar."""
    x, factor, total = ones(mib, first), slowly(ones(mib, second)), session.put(0.0, first)
    for step in range(steps):
        with session.device(first):
            made = x * factor + step
        with session.device(second):
            made = -made
        with session.device(first):
            total = total - made.max()
    assert float(total) == steps * (steps + 1) / 2


def traced(session, first, second, mib, steps):
    """Two calls, each with half of the steps in one graph."""

    @tt.function
    def half(x, total):
        for step in range(steps // 2):
            with session.device(first):
                made = x + step
            with session.device(second):
                total = total + slowly(made)
        return total

    x = ones(mib, first)
    assert float(half(x, half(x, session.put(0.0, second)))) == steps // 2 * (steps // 2 + 1)


def uploads(session, first, second, mib, steps):
    array, total = np.ones(int(mib * 2**17)), session.put(0.0, first)
    for _ in range(steps):
        total = total + slowly(session.put(array, first))
    assert float(total) == steps


def new_scalars(session, first, second, mib, steps):
    x = ones(mib, first)
    for step in range(steps):
        largest = (x + step).max()
    assert float(largest) == steps


PIPELINES = [slow_consumer, slow_producer, there_and_back, traced]


def fragments(session, device, mib, piece_mib, kept_one_in):
    """Fills that much with pieces, keeps a few, and fills what they leave with large tensors. Returns both kinds."""
    piece = ones(piece_mib, device)
    pieces = [piece + number for number in range(int(mib / (piece_mib + 2**-11)))]
    session.sync()
    pieces = pieces[::kept_one_in]
    large = [ones(40, device) + number for number in range(int(mib * (1 - 1 / kept_one_in)) // 40 - 1)]
    session.sync()
    return pieces, large
