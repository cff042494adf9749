"""Times each kernel beside TensorFlow's at one thread, compares their results, and prints the worst ratios first."""

import argparse
import inspect
import json
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import scipy.linalg  # noqa: F401  It has a BLAS of its own, which must be loaded before threads are limited.
from rich.console import Console
from rich.table import Table
from threadpoolctl import threadpool_limits

from benchmarks.kernel_cases import NO_WORK, Variable, cases
from teletensor.common import dtypes
from teletensor.common.ops import OPS
from teletensor.common.ops.binding import bind_flat, convert_attrs
from teletensor.common.ops.state import VariableCell
from teletensor.server.devices.numpy import NUMPY
from teletensor.server.memory.budget import Memory
from teletensor.server.memory.meter import Demand, Meter
from teletensor.server.memory.process import prepare_to_be_shared

GOAL = 3
ROUNDS = 7


class Ours:
    """Calls the kernel as a worker does for large tensors: through its meter."""

    def __init__(self, case):
        flat = [x for given in case.inputs for x in (given if isinstance(given, list) else [given])]
        self.inputs = [self._cell(x) if isinstance(x, Variable) else np.asarray(x) for x in flat]
        op, types = OPS[case.op], [getattr(x, "dtype", dtypes.RESOURCE) for x in self.inputs]
        self.bound = bind_flat(op, types, convert_attrs(op, case.attrs))
        memory = Memory(2**40)
        self.kernel, self.meter = self.bound.kernel(NUMPY, self), Meter(memory, memory.allowance())
        self.stream = np.random.default_rng(0)

    @staticmethod
    def _cell(variable):
        cell = VariableCell("")
        cell.assign(variable.initial.copy())
        return cell

    def generator(self, seed, seed2):
        return self.stream

    def run(self):
        (result,) = self.meter.run(lambda *inputs: (self.kernel(*inputs),), self.inputs, Demand())
        # A view costs nothing now, but more for the op that reads it. So it is charged the copy that TensorFlow makes.
        return [np.asarray(x, order="C") for x in ([result] if self.bound.has_bare_output else result or ())]

    def results(self):
        return self.run() or [x.value for x in self.inputs if isinstance(x, VariableCell)]


class Theirs:
    def __init__(self, tf, case):
        self.variables = []

        def convert(given):
            if isinstance(given, Variable):
                self.variables.append(tf.Variable(given.initial))
                return self.variables[-1].handle
            return list(map(convert, given)) if isinstance(given, list) else tf.constant(given)

        self.function = getattr(tf.raw_ops, case.op)
        names = inspect.signature(self.function).parameters  # The inputs come first.
        self.arguments = dict(zip(names, map(convert, case.inputs), strict=False)) | case.attrs

    def run(self):
        return self.function(**self.arguments)

    def results(self):
        result = self.run()
        outputs = self.variables if result is None else result if isinstance(result, list | tuple) else [result]
        return [x.numpy() for x in outputs]


def compare(case, ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        agree = (mine.dtype, mine.shape) == (other.dtype, other.shape)
        if agree and OPS[case.op].is_random:  # The streams differ, so their moments must do.
            error = 6 * other.std() / np.sqrt(other.size)
            agree = abs(mine.mean() - other.mean()) < error and abs(mine.std() - other.std()) < error
        elif agree and mine.dtype in dtypes.INEXACT:  # A long sum may cancel, so errors go by the typical element too.
            agree = np.allclose(mine, other, rtol=1e-3, atol=1e-3 * np.abs(other).mean(dtype=float))
        elif agree:
            agree = np.array_equal(mine, other)
        if not agree:
            raise RuntimeError(f"{case.op} ({case.label}) gave {mine.ravel()}, but TensorFlow gave {other.ravel()}")


def seconds(contender):
    """Other processes inflate the time that passes, and a thread that spins inflates processor time."""
    wall, processor = time.perf_counter(), time.process_time()
    contender.run()
    return min(time.process_time() - processor, time.perf_counter() - wall)


def measure(tf, case, rounds):
    contenders = Ours(case), Theirs(tf, case)
    compare(case, *(contender.results() for contender in contenders))
    turns = [[seconds(contender) for contender in contenders] for _ in range(rounds + 1)][1:]
    ours, theirs = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    names = {"op": case.op, "case": case.label, "family": OPS[case.op].family}
    return names | {"teletensor_ms": ours, "tensorflow_ms": theirs, "ratio": ours / theirs}


def _measure_all(only, rounds):
    prepare_to_be_shared()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    # Kernels run on a thread other than the first, and so on a heap that gives memory back by other rules.
    with threadpool_limits(1), ThreadPoolExecutor(1) as executor:
        chosen = (case for case in cases() if not only or case.op in only)
        found = [executor.submit(measure, tf, case, rounds).result() for case in chosen]
    wanted = set(only or {name for name in OPS if hasattr(tf.raw_ops, name)} - NO_WORK)
    if missing := wanted - {row["op"] for row in found}:
        raise RuntimeError(f"there is no case for {', '.join(sorted(missing))}")
    return found


def rows(only=(), rounds=ROUNDS):
    """A dict per case, worst first. `ratio` is our time over TensorFlow's. The caller's process is left as it is."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return sorted(pool.submit(_measure_all, only, rounds).result(), key=lambda row: -row["ratio"])


def show(found):
    by_case = Table("Op", "Case", "teletensor, ms", "TensorFlow, ms", "Ratio")
    for row in found:
        times = f"{row['teletensor_ms']:.3f}", f"{row['tensorflow_ms']:.3f}"
        by_case.add_row(row["op"], row["case"], *times, f"{row['ratio']:.2f}")
    by_family = Table("Family", "Cases", "Median ratio", "Worst", f"Over {GOAL}x")
    for family in [*sorted({row["family"] for row in found}), None]:
        ratios = [row["ratio"] for row in found if family in (None, row["family"])]
        figures = len(ratios), f"{statistics.median(ratios):.2f}", f"{max(ratios):.2f}", sum(r > GOAL for r in ratios)
        by_family.add_row(family or "All", *map(str, figures))
    Console(width=160).print(by_case, by_family)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=(), choices=sorted(OPS), metavar="OP")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    found = rows(arguments.only, arguments.rounds)
    show(found)
    if arguments.json:
        arguments.json.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
