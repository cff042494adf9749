"""Marks the cases of a parametrized test that `make test` and `pytest --sample` leave out."""

import collections

import pytest

SAMPLE_STEP = 3
_WIDE = 6  # A test with this many slow cases is a sweep, whatever they are.
_VERY_WIDE = 30  # And so is one with this many quick cases, of which `--sample` runs every second.


def slow_except(cases, quick):
    """Marks as slow every case that is not in `quick`."""
    return _marked(cases, quick, lambda _: [pytest.mark.slow])


def sweep(cases, quick):
    """Like `slow_except`, but `--sample` runs only every third of the slow cases, however few they are."""
    return _marked(cases, quick, lambda index: [pytest.mark.slow, *[pytest.mark.unsampled] * (index % SAMPLE_STEP > 0)])


def unsampled(items):
    """The items that `--sample` leaves out."""
    left_out = {item for item in items if item.get_closest_marker("unsampled")}
    slow_cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("slow") and not item.get_closest_marker("every_case"):
            slow_cases[item.path, item.originalname].append(item)
    for cases in slow_cases.values():
        if len(cases) >= _WIDE and left_out.isdisjoint(cases):
            left_out.update(case for index, case in enumerate(cases) if index % SAMPLE_STEP)
    quick_cases = collections.defaultdict(list)
    for item in items:
        if not (item.get_closest_marker("slow") or item.get_closest_marker("every_case")):
            quick_cases[item.path, item.originalname].append(item)
    for (_, name), cases in quick_cases.items():
        if len(cases) >= _VERY_WIDE:
            left_out.update(cases[len(name) % 2 :: 2])  # Tests over the same ops then tend to take different halves.
    return left_out


def _marked(cases, quick, marks_for):
    slow = [case for case in cases if case not in quick]
    return [case if case in quick else pytest.param(case, marks=marks_for(slow.index(case))) for case in cases]
