"""Finds the kernels that hold the GIL, and so keep a worker from answering anyone else.

A second thread ticks while a kernel runs. The hold is the most processor time that the kernel's thread took between
two ticks, so other programs on the machine add little to it. Inputs are small at first. A kernel that holds the GIL on
them for over 3 ms is tried again on large ones, if its case can grow.
"""

import argparse
import itertools
import re
import sys
import threading
import time

import numpy as np
import scipy.linalg  # noqa: F401  It has a BLAS of its own, which must be loaded before threads are limited.
from threadpoolctl import threadpool_limits

from benchmarks import gil_cases, kernel_cases
from benchmarks.kernels import Ours
from teletensor.common.ops import OPS
from teletensor.server.memory.process import prepare_to_be_shared

GOAL_SECONDS = 0.2
SMALL = 1 << 20
SUSPECT_SECONDS = 0.003  # On 64 times the elements, that would be the goal.


def longest_hold(run):
    clock, readings, is_done = time.pthread_getcpuclockid(threading.get_ident()), [], False

    def tick():
        while not is_done:
            readings.append(time.clock_gettime(clock))
            time.sleep(0.0002)
        readings.append(time.clock_gettime(clock))

    ticker = threading.Thread(target=tick)
    ticker.start()
    try:
        readings.append(time.clock_gettime(clock))
        run()
    finally:
        is_done = True
        ticker.join()
    return max(after - before for before, after in itertools.pairwise(readings))


def hold_of(case, harmless):
    """The least of three tries, since a ticker that is kept from its core makes a hold look longer."""
    kernel, holds = Ours(case), []
    while len(holds) < 3 and min(holds, default=np.inf) > harmless:
        holds.append(longest_hold(kernel.run))
    return min(holds)


def name_of(case):
    return f"{case.op} {case.label}".strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="Try only the cases whose names match.")
    parser.add_argument("--large", type=int, default=16, help="How many Mi elements large inputs have.")
    arguments = parser.parse_args()
    prepare_to_be_shared()
    threadpool_limits(1)
    np.seterr(all="ignore")

    suspects, tried, count = {}, set(), 0
    for case in itertools.chain(kernel_cases.cases(), gil_cases.cases(SMALL)):
        if re.search(arguments.pattern, name_of(case)):
            tried.add(case.op)
            count += 1
            if (hold := hold_of(case, SUSPECT_SECONDS)) > SUSPECT_SECONDS:
                suspects[name_of(case)] = hold
    print(f"{count} cases of {len(tried)} ops. Milliseconds on 1 Mi and {arguments.large} Mi elements:", flush=True)
    worst = 0
    for case in gil_cases.cases(arguments.large * SMALL) if suspects else ():
        if small := suspects.pop(name_of(case), None):
            large = hold_of(case, GOAL_SECONDS)
            worst = max(worst, large)
            print(f"{1000 * small:6.0f} {1000 * large:6.0f}  {name_of(case)}", flush=True)
    for name, small in suspects.items():
        print(f"{1000 * small:6.0f} {'':6}  {name}")
    if not arguments.pattern:
        print("Not tried:", *sorted(OPS.keys() - tried - kernel_cases.NO_WORK))
    sys.exit(worst > GOAL_SECONDS)


if __name__ == "__main__":
    main()
