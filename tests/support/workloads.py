"""Short random programs that check their own results. Each takes a session and a `random.Random`.

If a worker is lost they raise `UnavailableError`, and leave nothing waiting.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import teletensor as tt
from tests.support.helpers import assert_same
from tests.support.programs import Program


def views(session, random):
    program = Program(random.random(), random.sample(session.devices, 3))
    for _ in range(15):
        program.advance()
    program.compare()


def traced_views(session, random):
    program = Program(random.random(), random.sample(session.devices, 3), traceable=True)
    local, remote = [array.copy() for array in program.local], [tensor.copy() for tensor in program.remote]
    for _ in range(8):
        program.advance()

    def run(live):
        live = list(live)
        for step in program.steps:
            step(live)
        return live

    traced = tt.function(run)
    for _ in range(2):
        for tensor, array in zip(traced(remote), run(local), strict=True):
            assert_same(tensor, array)


def counted_updates(session, random):
    """Each update has an element of its own, so one that is doubled cannot hide one that is lost."""
    steps = np.eye(12, dtype="int64")
    counts = tt.Variable(steps[0] * 0, device=random.choice(session.devices))
    add, deltas = random.choice([counts.assign_add, tt.function(lambda delta: counts.assign_add(delta) is None)]), []
    for step in steps:
        deltas.append(session.put(step, random.choice(session.devices)).to_device(counts.device))
        add(deltas[-1])
    assert_same(sum(deltas), steps.sum(0))  # Raises if an update was left out because its input was lost.
    assert_same(counts.read_value(), steps.sum(0))


def staged_elements(session, random):
    area = tt.StagingArea(["int64"], capacity=random.randrange(3), device=random.choice(session.devices))
    reader = random.choice(session.devices)
    with ThreadPoolExecutor(1) as pool:
        taken = pool.submit(lambda: [element for (element,) in area])
        with contextlib.closing(area):
            for number in range(6):
                area.put([session.put(number, random.choice(session.devices))])
    assert [element.to_device(reader).item() for element in taken.result()] == list(range(6))


def large_transfers(session, random):
    """Moves values that are smaller and larger than the threshold for chunked transfers."""
    array = np.random.default_rng(random.randrange(1000)).integers(0, 2**31, (random.randint(50, 500), 1001))
    tensor = session.put(array.T, random.choice(session.devices))
    for _ in range(random.randrange(3)):
        tensor, array = tensor.to_device(random.choice(session.devices)) + 1, array + 1
    assert_same(tensor.T, array)


WORKLOADS = (views, traced_views, counted_updates, staged_elements, large_transfers)
