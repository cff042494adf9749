"""Random tensors, drawn on workers, with the interface of `numpy.random`."""

from teletensor.client.arrays.random import (
    Generator,
    choice,
    default_rng,
    get_state,
    normal,
    permutation,
    rand,
    randint,
    randn,
    random,
    seed,
    set_state,
    shuffle,
    standard_normal,
    uniform,
)

__all__ = [
    "Generator",
    "choice",
    "default_rng",
    "get_state",
    "normal",
    "permutation",
    "rand",
    "randint",
    "randn",
    "random",
    "seed",
    "set_state",
    "shuffle",
    "standard_normal",
    "uniform",
]
