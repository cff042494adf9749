"""The entries of `table.FUNCTIONS`, by family. Importing a family enters its functions."""

from teletensor.client.ndarray.functions import (  # noqa: F401
    applying,
    bits,
    comparing,
    conversion,
    coordinates,
    creation,
    diagonals,
    editing,
    joining,
    padding,
    products,
    selecting,
    sets,
    shapes,
    sorting,
    standard,
    strides,
    ufunc_methods,
    writing,
)
