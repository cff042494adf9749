"""`Tensor`: what the user holds."""

from teletensor.client.ndarray.protocols import NumpyProtocols
from teletensor.client.tensor.tensor import TensorBase


class Tensor(TensorBase, NumpyProtocols):
    """A value on a worker's device. Dropping the last reference frees it there. Sessions make these; users do not."""

    __slots__ = ()
