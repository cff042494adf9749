"""`Tensor`: what the user holds."""

from teletensor.client.ndarray.members import ArrayMembers
from teletensor.client.ndarray.protocols import NumpyProtocols


class Tensor(ArrayMembers, NumpyProtocols):
    """A value on a worker's device. Dropping the last reference frees it there. Sessions make these; users do not."""

    __slots__ = ()
