"""Which memory an array keeps alive."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from teletensor.common.device_arrays import Allocation, DeviceArray
from teletensor.common.dtypes import HostArray

Owner: TypeAlias = HostArray | Allocation


def owner_of(value: Any) -> Owner | None:
    """The object that represents a whole buffer and lives as long as any view of it. None if `value` is no array."""
    if isinstance(value, DeviceArray):
        return value.owner
    owner = None
    while value is not None:
        if isinstance(value, np.ndarray):
            owner = value
        value = getattr(value, "base", None)
    return owner


def owners_of(values: Iterable[Any]) -> dict[int, Owner]:
    """The distinct owners of the values, by `id`."""
    return {id(owner): owner for owner in map(owner_of, values) if owner is not None}


def host_bytes(owner: Owner) -> int:
    return owner.nbytes if isinstance(owner, np.ndarray) or owner.is_on_host else 0
