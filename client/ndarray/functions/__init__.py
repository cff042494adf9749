"""The entries of `table.FUNCTIONS`, by family. Importing a family enters its functions."""

from teletensor.client.ndarray.functions import (  # noqa: F401
    comparing,
    diagonals,
    joining,
    padding,
    products,
    selecting,
    shapes,
    sorting,
    standard,
    ufunc_methods,
)
