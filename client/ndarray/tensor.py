"""`Tensor`: what the user holds."""

from typing import TYPE_CHECKING

from teletensor.client.ndarray.members import ArrayMembers
from teletensor.client.ndarray.protocols import NumpyProtocols
from teletensor.client.ndarray.scalar_classes import apparent_class


class Tensor(ArrayMembers, NumpyProtocols):
    """A value on a worker's device. Dropping the last reference frees it there. Sessions make these; users do not."""

    __slots__ = ()

    if not TYPE_CHECKING:
        __class__ = property(apparent_class)
