"""Our own functions may allocate a result and then write to it. `recover` must not bring back those stages."""

from typing import Any, TypeVar

from teletensor.client.tensor.eager import Remote
from teletensor.client.tensor.storage import Storage

T = TypeVar("T")


def sealed(result: T, *arguments: Any) -> T:
    """Seals the tensors in a function's result, except those that share a storage with its arguments."""
    if isinstance(result, Remote):
        if (root := result.root).is_written and not _holds(arguments, root):
            root.seal()
    elif isinstance(result, list | tuple):
        for part in result:
            sealed(part, *arguments)
    return result


def _holds(value: Any, storage: Storage) -> bool:
    if isinstance(value, Remote):
        return value.root is storage
    return isinstance(value, list | tuple) and any(_holds(part, storage) for part in value)
