"""The table of Hypothesis strategies, with one for each op."""

from hypothesis import strategies as st

from teletensor.common.ops import OPS

STRATEGIES = {}
# Functions from an op to its strategy, so that a test can pass a copy of the op that allows fewer dtypes.
SOURCES = {}


def calls_of(*names):
    """Registers `function(draw, op) -> Call` as the source of valid calls for the named ops."""

    def register(function):
        for name in names:
            assert name not in STRATEGIES, f"{name} has two strategies"
            SOURCES[name] = st.composite(function)
            STRATEGIES[name] = SOURCES[name](OPS[name])
        return function

    return register
