"""Checks `tt.grad` against central differences along a random direction, which tests every element at once."""

import numpy as np

import teletensor as tt

STEP = 1e-5
TOLERANCE = 1e-6


def noise_like(random, x):
    values = random.uniform(-1, 1, x.shape)
    return np.asarray(values + 1j * random.uniform(-1, 1, x.shape) if x.dtype.kind == "c" else values)


def slope_of(f, directions):
    """The derivative of `f` along `directions`, as a function that can be differentiated in turn."""
    return lambda xs: sum((g * v.conj()).real.sum() for g, v in zip(tt.grad(f)(xs), directions, strict=True))


def difference(session, f, point, directions, step):
    ends = ([session.put(x + by * v) for x, v in zip(point, directions, strict=True)] for by in (step, -step))
    ahead, behind = map(f, ends)
    return float(ahead - behind) / (2 * step)


def check(session, f, point, random):
    """Asserts that the first and second derivatives of `f` at `point`, a list of arrays, are right.

    Returns False if it cannot tell, because differences with two step sizes disagree: `f` has a kink or a pole nearby.
    """
    for order in ("first", "second"):
        directions = [noise_like(random, x) for x in point]
        slope = slope_of(f, directions)
        found, expected = float(slope(list(map(session.put, point)))), difference(session, f, point, directions, STEP)
        allowed = TOLERANCE * (1 + abs(expected))
        if not abs(found - expected) < allowed:
            is_smooth = abs(difference(session, f, point, directions, 3 * STEP) - expected) < allowed / 10
            assert not is_smooth, f"the {order} derivative is {expected}, but grad gives {found}"
            return False
        f = slope
    return True
