"""The floor: the same NumPy calls, in this process."""

from concurrent.futures import ThreadPoolExecutor

import safetensors.numpy

from benchmarks import formulas, loops, models
from benchmarks.work import bulk, doubler, small


def products(matrix, count):
    x = matrix
    for _ in range(count):
        x = x @ matrix
    return x[-1, -1]


class LocalNumpy:
    def __init__(self, cleanup):
        pass

    def chain(self, clock, count):
        x, one = small(0), small(1)
        with clock:
            for _ in range(count):
                x = x + one
        return x

    graph = chain

    def slice_loop(self, clock, count, loop):
        arrays = loops.inputs()
        with clock:
            return loops.run(loop, count, arrays)

    def upload(self, clock, size):
        value = bulk(size)
        with clock:
            copy = value.copy()
            return copy.max()

    download = worker_to_worker = upload

    def matmul(self, clock, count):
        matrix = doubler()
        with clock:
            return products(matrix, count)

    def formula(self, clock, _, formula):
        arrays = formulas.inputs(formulas.ELEMENTS)
        with clock:
            result = formulas.evaluate(formula, *arrays)
        return result[-1]

    def two_workers(self, clock, count, workers):
        """What this machine gains from a second core."""
        matrices = [doubler(), doubler()]
        with ThreadPoolExecutor(workers) as threads, clock:
            return list(threads.map(products, matrices, [count // 2] * 2))

    def gpt2(self, clock, count):
        return models.generate(clock, models.gpt2().Model(safetensors.numpy.load_file(models.weights_file())), count)

    def mixture(self, clock, _):
        return models.fit_mixture(clock, models.digits()[0])

    def training(self, clock, count):
        return models.train(clock, models.descent(models.gradients_by_hand), models.network(), count)
