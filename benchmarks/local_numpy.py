"""The floor for small ops: the same NumPy calls, in this process."""

from benchmarks.work import small


class LocalNumpy:
    def __init__(self, cleanup):
        pass

    def chain(self, clock, count):
        x, one = small(0), small(1)
        with clock:
            for _ in range(count):
                x = x + one
        return x[0]

    graph = chain
