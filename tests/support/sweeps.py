"""Marks the cases of a parametrized test that `make test` and `pytest --sample` leave out."""

import pytest

SAMPLE_STEP = 3


def slow_except(cases, quick):
    """Marks as slow every case that is not in `quick`."""
    return _marked(cases, quick, lambda _: [pytest.mark.slow])


def sweep(cases, quick):
    """Like `slow_except`, but `--sample` runs only every third of the slow cases.

    Use it for seeds and dtypes, whose cases repeat one check. Where each case is a feature, use `slow_except`.
    """
    return _marked(cases, quick, lambda index: [pytest.mark.slow, *[pytest.mark.unsampled] * (index % SAMPLE_STEP > 0)])


def _marked(cases, quick, marks_for):
    slow = [case for case in cases if case not in quick]
    return [case if case in quick else pytest.param(case, marks=marks_for(slow.index(case))) for case in cases]
